"""The BoostedExpmKernelClassifier estimator."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import assert_all_finite, check_consistent_length, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from .._common.estimator import public
from .._common.inputs import from_containers
from .._common.memory import HOST, require_memory
from .._common.parameters import check_choice, check_number
from .._common.progress import Verbose
from ._base import BaseBoostedExpm, Targets


@public
class BoostedExpmKernelClassifier(ClassifierMixin, BaseBoostedExpm):
    """Kernel classification by gradient flow, boosted over random batches of samples.

    Codes each class as a column of +1 and -1, learns the columns as `BoostedExpmKernelRegressor`
    does, and predicts the class with the largest output. It has that class's parameters and
    attributes, and those below. Without `groups`, its random folds are stratified.

    Parameters
    ----------
    class_weight : dict, "balanced" or None, default=None
        The weight of each class in the loss, and in the score of held-out samples. "balanced"
        gives all classes the same total weight.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels.
    validation_scores_ : ndarray
        The held-out R^2 of the coded classes, after shrinking the outputs by up to a half where
        that helps. It follows accuracy, with far less noise.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from sklearn_convkernel import BoostedExpmKernelClassifier, MyrtleRandomFeatures
    >>> digits = load_digits()
    >>> model = BoostedExpmKernelClassifier(features=MyrtleRandomFeatures(), random_state=0)
    >>> model = model.fit(digits.images[::2], digits.target[::2])
    >>> model.score(digits.images[1::2], digits.target[1::2]) > 0.98
    True
    """

    def __init__(
        self,
        *,
        preprocess: Any = None,
        augment: Callable[..., Any] | None = None,
        features: Any = None,
        kernel: Any = "linear",
        gamma: float | str = "scale",
        degree: int = 3,
        coef0: float = 1.0,
        flow_time: float | str = "auto",
        learning_rate: float = 1.0,
        batch_size: int = 2560,
        coverage: float = 2 / 3,
        max_iter: int = 100,
        early_stopping: bool = True,
        cv: Any = 5,
        solver: str = "auto",
        fit_intercept: bool = True,
        class_weight: Mapping[Any, float] | str | None = None,
        warm_start: bool = False,
        checkpoint_dir: str | os.PathLike | None = None,
        device: str = "auto",
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: Verbose = "auto",
    ) -> None:
        super().__init__(
            preprocess=preprocess,
            augment=augment,
            features=features,
            kernel=kernel,
            gamma=gamma,
            degree=degree,
            coef0=coef0,
            flow_time=flow_time,
            learning_rate=learning_rate,
            batch_size=batch_size,
            coverage=coverage,
            max_iter=max_iter,
            early_stopping=early_stopping,
            cv=cv,
            solver=solver,
            fit_intercept=fit_intercept,
            warm_start=warm_start,
            checkpoint_dir=checkpoint_dir,
            device=device,
            n_jobs=n_jobs,
            random_state=random_state,
            verbose=verbose,
        )
        self.class_weight = class_weight

    def decision_function(self, X: Any) -> np.ndarray:
        """The output per class; for two classes, one that is positive for `classes_[1]`."""
        outputs = self._outputs(X, slice(-1, None))[:, 0]
        return outputs[:, 0] if len(self.classes_) == 2 else outputs

    def predict(self, X: Any) -> np.ndarray:
        """Predict the labels of `X`."""
        return self._decode(self._outputs(X, slice(-1, None))[:, 0])

    def staged_predict(self, X: Any) -> Iterator[np.ndarray]:
        """Yield the labels predicted after each round. The features of `X` are computed once."""
        return map(self._decode, self._outputs(X, slice(None)).swapaxes(0, 1))

    def _code_targets(self, y: Any, samples: np.ndarray) -> Targets:
        y = column_or_1d(from_containers(y), warn=True)
        assert_all_finite(y, input_name="y")
        check_consistent_length(samples, y)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        n_classes = len(self.classes_)
        if n_classes < 2:
            raise ValueError(f"y has only one class, {y[0]}. A classifier needs at least two.")
        require_memory(
            8 * 8 * len(y) * n_classes,
            HOST,
            f"Coding {n_classes:,} classes for {len(y):,} samples",
            "Merge classes, or use the regressor if y holds quantities.",
        )

        # Two classes need one column, which is positive for the second.
        coded_classes = [1] if n_classes == 2 else np.arange(n_classes)
        targets = np.where(codes[:, None] == coded_classes, 1.0, -1.0)
        return Targets(y, targets, self._class_weights(y)[codes])

    def _decode(self, outputs: np.ndarray) -> np.ndarray:
        binary = len(self.classes_) == 2
        return self.classes_[(outputs[:, 0] > 0).astype(int) if binary else outputs.argmax(axis=1)]

    def _class_weights(self, y: np.ndarray) -> np.ndarray:
        given = self.class_weight
        if isinstance(given, Mapping):
            for label, weight in given.items():
                check_number(f"class_weight[{label!r}]", weight, allow_zero=True)
            # scikit-learn's lookup takes the label "1" for the number 1.
            labels = self.classes_.tolist()
            if set(given) - set(labels) and set(labels) - set(given):
                raise ValueError(
                    f"class_weight has keys {list(given)}, but y has classes {labels}."
                )
            weights = np.array([given.get(label, 1) for label in labels], float)
        else:
            check_choice("class_weight, unless it is a dict,", given, ("balanced", None))
            weights = compute_class_weight(given, classes=self.classes_, y=y)
        if not weights.any():
            raise ValueError("class_weight is zero for every class. Give one a positive weight.")
        return weights
