"""The grouped FM with a group for each field, and `meets` learned off its diagonal."""

from typing import TYPE_CHECKING

from numpy import float32 as f32

from fmstream.kernels.runtime.jit import inline
from fmstream.kernels.runtime.simd import Pointer, between, load, splat, store, total
from fmstream.kernels.staging import Weights
from fmstream.kernels.steps import HALF, Reader, Steps, padded
from fmstream.models.grouped import GroupedFM

if TYPE_CHECKING:
    pass


class FwFM(GroupedFM):
    groups_by_field = True
    most_fields = 200
    splits = False

    @property
    def gradients_size(self) -> int:
        """The sums are kept here too, transposed."""
        return self.sums_size + self.width * padded(self.groups)

    def work_per_row(self, features: float) -> float:
        return super().work_per_row(features) + self.groups**2 * self.width / 64

    def steps(self, read: Reader) -> Steps:
        width, groups, row = self.width, self.groups, padded(self.groups)
        transposed, accumulator = self.sums_size, groups * row
        per_pair = f32(1 / max(1, groups * (groups - 1)))

        @inline
        def learn_meets(
            weights: Weights, sums: Pointer, gradients: Pointer, loss_gradient: float, rate: float
        ) -> None:
            for group in range(groups):
                for factor in range(width):
                    gradients[transposed + factor * row + group] = sums[group * width + factor]
            # One AdaGrad accumulator, stored after the matrix, keeps the matrix symmetric.
            step = rate / (f32(1) + weights.meets[accumulator]) ** HALF
            squares = splat(0, row)
            for group in range(groups):
                meets = load(weights.meets, group * row, row)
                squares += meets * meets
            # Held to a mean square of one, or the matrix would grow to undo the factors' penalty.
            excess = f32(1) - max(f32(1), (total(squares) - f32(groups)) * per_pair) ** -HALF
            squares = splat(0, row)
            for group in range(groups):
                dots = splat(0, row)
                for factor in range(width):
                    others = load(gradients, transposed + factor * row, row)
                    dots += others * sums[group * width + factor]
                gradient = (dots - between(dots, group, group + 1)) * loss_gradient
                squares += gradient * gradient
                meets = load(weights.meets, group * row, row)
                meets -= (meets - between(meets, group, group + 1)) * excess
                store(weights.meets, group * row, meets - gradient * step)
            weights.meets[accumulator] += total(squares) * per_pair

        return super().steps(read)._replace(learn_shared=learn_meets)


FAMILY = FwFM
