"""scikit-learn estimators over data frames, arrays and sparse matrices."""

import tempfile
from typing import Any, Self

import numpy as np
import pyarrow as pa

from fmstream import api
from fmstream.errors import MissingExtraError
from fmstream.sources.inputs import as_array, as_table

try:
    from scipy import sparse
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import check_random_state
    from sklearn.utils.multiclass import type_of_target, unique_labels
    from sklearn.utils.validation import (
        check_array,
        check_consistent_length,
        check_is_fitted,
        column_or_1d,
        validate_data,
    )
except ModuleNotFoundError as error:
    raise MissingExtraError.of("sklearn", "fmstream.sklearn") from error

LABEL, WEIGHT = "(label)", "(weight)"


class _Estimator(BaseEstimator):
    """Parameters are those of `fmstream.train`; `settings` is a dict of any of its others.

    A data frame's columns get their roles as a file's do. An array's columns are named x0, x1,
    and so on. A sparse matrix is one column, x, of features with values.
    """

    _loss: str

    def __init__(
        self,
        *,
        model: str = "fm",
        rank: int | None = None,
        epochs: int | None = None,
        learning_rate: float | None = None,
        l2: float | None = None,
        threads: int | None = None,
        random_state: Any = 0,
        settings: dict[str, Any] | None = None,
    ) -> None:
        self.model, self.rank, self.epochs = model, rank, epochs
        self.learning_rate, self.l2, self.threads = learning_rate, l2, threads
        self.random_state, self.settings = random_state, settings

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = tags.input_tags.categorical = True
        return tags

    def _table(self, X: Any, reset: bool) -> pa.Table:
        if hasattr(X, "columns"):
            validate_data(self, X, reset=reset, skip_check_array=True)
            table: pa.Table = as_table(X)
            named = hasattr(self, "feature_names_in_")
            return table if named else table.rename_columns(self._names())
        if isinstance(X, list | tuple) and np.asarray(X).dtype.kind in "USO":
            X = np.asarray(X, object)  # NumPy would turn numbers beside text into text.
        kind = getattr(X, "dtype", np.dtype(float)).kind
        is_text = kind in "UST" or (kind == "O" and any(isinstance(x, str) for x in np.ravel(X)))
        options = {"accept_sparse": "csr", "ensure_all_finite": False}
        X = validate_data(self, X, reset=reset, dtype=None if is_text else "numeric", **options)
        if reset:
            self.sparse_ = sparse.issparse(X)
        if getattr(self, "sparse_", False):
            X = sparse.csr_array(X)
            return pa.table(
                {"x": pa.MapArray.from_arrays(X.indptr, X.indices, X.data.astype(float))}
            )
        X = X.toarray() if sparse.issparse(X) else X
        return pa.table([*map(as_array, X.T)], names=self._names())

    def _names(self) -> list[str]:
        if hasattr(self, "feature_names_in_"):
            return list(self.feature_names_in_)
        return [f"x{number}" for number in range(self.n_features_in_)]

    def _column(self, y: Any) -> np.ndarray:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        y = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=None, input_name="y")
        return np.asarray(y)

    def _learn(self, X: Any, y: np.ndarray, weights: Any, first: bool, partial: bool) -> Self:
        if first:
            self.sparse_ = False
        table = self._table(X, reset=first)
        check_consistent_length(np.empty(table.num_rows), y)
        weights = np.ones(len(y)) if weights is None else np.asarray(weights, float)
        if weights.shape != y.shape:
            raise ValueError(f"sample_weight has shape {weights.shape}; expected {y.shape}.")
        table = table.append_column(LABEL, pa.array(y)).append_column(WEIGHT, pa.array(weights))
        settings = self.get_params()
        seed = check_random_state(settings.pop("random_state")).randint(2**31 - 1)
        settings |= {"seed": seed, "loss": self._loss, **(settings.pop("settings") or {})}
        if partial:
            settings |= {"epochs": 1, "holdout": 0, "room_to_grow": True}
        with tempfile.TemporaryDirectory() as folder:
            if not first:
                # Not at a warm start that the user gave, which is their file.
                settings["warm_start"] = f"{folder}/model"
                self.model_.save(settings["warm_start"])
            self.model_: api.Model = api.train(table, label=LABEL, weight=WEIGHT, **settings)
        return self

    def _predictions(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "model_")
        # A fold may hold only new groups, and scikit-learn has no way to say that this is meant.
        table, columns = self._table(X, reset=False), self.model_.columns
        return self.model_.predict(table, new_values=columns, threads=self.threads)


class FMClassifier(ClassifierMixin, _Estimator):
    """A factorization machine for two classes."""

    _loss = "logistic"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def _encoded(self, y: np.ndarray, classes: Any) -> np.ndarray:
        kind = type_of_target(classes, input_name="y", raise_unknown=True)
        if kind.startswith("continuous"):
            raise ValueError(f"Unknown label type: {kind}. Use FMRegressor for numbers.")
        if kind != "binary":
            raise ValueError(f"Only binary classification is supported. The target is {kind}.")
        classes = unique_labels(classes)
        if len(classes) < 2:
            raise ValueError("The labels have only one class.")
        if not np.isin(y, classes).all():
            raise ValueError(f"y has labels that are not among the classes {classes}.")
        self.classes_ = classes
        return np.asarray(y == classes[1])

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        y = self._column(y)
        return self._learn(X, self._encoded(y, y), sample_weight, first=True, partial=False)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """One pass over these rows. The first call settles the columns' roles and bins."""
        y, first = self._column(y), not hasattr(self, "model_")
        if (
            not first
            and classes is not None
            and not np.array_equal(unique_labels(classes), self.classes_)
        ):
            raise ValueError(
                f"classes={classes} is not the same as on the first call: {self.classes_}."
            )
        if not first:
            classes = self.classes_
        elif classes is None:
            classes = y
        return self._learn(X, self._encoded(y, classes), sample_weight, first, partial=True)

    def predict_proba(self, X: Any) -> np.ndarray:
        positive = self._predictions(X)
        return np.stack([1 - positive, positive], axis=1)

    def predict(self, X: Any) -> np.ndarray:
        positive = self._predictions(X) > 0.5
        return np.asarray(self.classes_[positive.astype(int)])


class FMRegressor(RegressorMixin, _Estimator):
    """A factorization machine with squared loss."""

    _loss = "squared"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        return self._learn(
            X, self._column(y).astype(float), sample_weight, first=True, partial=False
        )

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """One pass over these rows. The first call settles the columns' roles and bins."""
        first = not hasattr(self, "model_")
        return self._learn(X, self._column(y).astype(float), sample_weight, first, partial=True)

    def predict(self, X: Any) -> np.ndarray:
        return self._predictions(X)
