"""The grouped FM with a group for each field, and `meets` learned off its diagonal."""

from typing import TYPE_CHECKING

from numpy import float32 as f32

from fmstream.kernels.rows import Weights
from fmstream.kernels.runtime.jit import inline
from fmstream.kernels.runtime.simd import Pointer, between, load, splat, store, total
from fmstream.kernels.steps import HALF, Reader, Steps, padded
from fmstream.models.grouped import GroupedFM

if TYPE_CHECKING:
    pass


class FwFM(GroupedFM):
    groups_by_field = True
    most_fields = 200

    @property
    def gradients_size(self) -> int:
        """The sums are kept here too, transposed."""
        return self.sums_size + self.width * padded(self.groups)

    @property
    def shared_size(self) -> int:
        return self.groups * padded(self.groups)

    def work_per_row(self, features: float) -> float:
        return super().work_per_row(features) + self.groups**2 * self.width / 64

    def steps(self, read: Reader) -> Steps:
        width, groups, row = self.width, self.groups, padded(self.groups)
        transposed, accumulator = self.sums_size, groups * row
        per_pair = f32(1 / max(1, groups * (groups - 1)))

        @inline
        def add_products(
            sums: Pointer, gradients: Pointer, loss_gradient: float, shared: Pointer
        ) -> None:
            for group in range(groups):
                for factor in range(width):
                    scaled = sums[group * width + factor] * loss_gradient
                    gradients[transposed + factor * row + group] = scaled
            for group in range(groups):
                dots, resting = load(shared, group * row, row), splat(0, row)
                for factor in range(width):  # They take turns: a multiply-add is slow to finish.
                    others = load(gradients, transposed + factor * row, row)
                    dots, resting = resting, dots + others * sums[group * width + factor]
                store(shared, group * row, dots + resting)

        @inline
        def step_meets(weights: Weights, shared: Pointer, rate: float) -> None:
            squares, sizes = splat(0, row), splat(0, row)
            for group in range(groups):
                dots, meets = load(shared, group * row, row), load(weights.meets, group * row, row)
                gradient = dots - between(dots, group, group + 1)
                store(shared, group * row, gradient)
                squares += gradient * gradient
                sizes += meets * meets
            # One AdaGrad accumulator, stored after the matrix, keeps the matrix symmetric.
            weights.meets[accumulator] += total(squares) * per_pair
            step = rate / (f32(1) + weights.meets[accumulator]) ** HALF
            # Held to a mean square of one, or the matrix would grow to undo the factors' penalty.
            excess = f32(1) - max(f32(1), (total(sizes) - f32(groups)) * per_pair) ** -HALF
            for group in range(groups):
                meets = load(weights.meets, group * row, row)
                meets -= (meets - between(meets, group, group + 1)) * excess
                store(weights.meets, group * row, meets - load(shared, group * row, row) * step)

        return super().steps(read)._replace(add_shared=add_products, step_shared=step_meets)


FAMILY = FwFM
