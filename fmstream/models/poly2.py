"""score = sum w x + sum over pairs of w_ij x_i x_j: a linear model whose features include pairs."""

from fmstream.models.linear import Linear


class Poly2(Linear):
    hashes_pairs = True
    most_features = 500

    def steps_per_row(self, features: float) -> float:
        return features * (features + 1) / 2


FAMILY = Poly2
