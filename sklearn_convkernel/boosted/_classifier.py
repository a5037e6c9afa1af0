"""The BoostedExpmKernelClassifier estimator."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .._sklearn.estimator import public, with_constructor
from ._base import BaseBoostedExpm
from ._classification import Classification


@public
@with_constructor
class BoostedExpmKernelClassifier(Classification, BaseBoostedExpm):
    """Kernel classification by gradient flow, boosted over random batches of samples.

    Codes each class as a column of +1 and -1, learns the columns as `BoostedExpmKernelRegressor`
    does, and predicts the class with the largest output. Without `groups`, its random folds are
    stratified. A matrix `y` of 0 and 1 is multi-label: each class with a positive output is
    predicted.

    Parameters
    ----------
    preprocess : transformer, default=None
        Fitted on `X` and applied to it first.
    augment : callable, default=None
        A random change of one float image `(channels, height, width)`, such as a torchvision v2
        transform. It acts after `preprocess`, on training images only, anew in each round, and is
        seeded by `random_state`. Before `MyrtleRandomFeatures` it may crop.
        It needs the linear kernel.
    features : transformer or FeatureSource, default=None
        Fitted and applied last. For a `FeatureSource`, such as `MyrtleRandomFeatures`, the
        matrix of features need never exist. Both transformers are cloned, and follow this
        estimator's `random_state`, `device`, `n_jobs` and `verbose` unless they set their own.
    nuisances : list, "auto" or None, default=None
        Changes of an image to which the model should not respond: any of "focus", "exposure",
        "noise", "colour", "geometry" and "compression", and functions of one float image
        `(channels, height, width)`. They act on the raw pixels of a few hundred training images.
        "auto" takes each named kind unless held-out samples show that it carries the label.
        It needs the kernel "linear", "rbf" or "poly".
    kernel : str or callable, default="linear"
        "linear", "rbf", "laplacian" or "poly", on the flattened output of the steps above;
        a `MyrtleKernel`, of which a clone is fitted; a function `kernel(X, Y)` that returns a Gram
        matrix; or "precomputed". It may be singular, but not indefinite.
    gamma : float or "scale", default="scale"
        For "rbf", "laplacian" and "poly", as in scikit-learn. "scale" is one over the number of
        features times their variance, or for "laplacian" their standard deviation.
    degree : int, default=3
        The degree of "poly".
    coef0 : float, default=1.0
        The constant term of "poly".
    flow_time : float, array-like or "auto", default="auto"
        The time `t` of each solve, or one for each output. "auto" chooses it on held-out samples.
    learning_rate : float, default=1.0
        The factor, at most 2, on each round's mean. A single solve does not use it.
    batch_size : int, default=2560
        The most samples in a batch. Data past one batch gets at least two a round.
    coverage : float, default=2/3
        The least share of the samples that a round's batches cover.
    max_iter : int, default=100
        The most rounds.
    early_stopping : bool, default=True
        Find the best number of rounds on held-out samples, then fit that many on all samples.
    cv : int, float, splitter or list of splits, default=5
        How samples are held out: a number of random folds, a fraction, or a scikit-learn
        splitter. Folds and fractions keep each of `groups` on one side. Data of one batch uses
        all the splits; larger data the last few, enough to hold out 500 samples. Copies and
        near-copies of a sample always stay on one side.
    solver : {"auto", "dual", "primal"}, default="auto"
        A "dual" model keeps the training samples and a coefficient for each. A "primal" model
        keeps a coefficient per feature, and needs the linear kernel. They predict the same.
        "auto" is primal for the linear kernel, if its coefficients fit in memory.
    fit_intercept : bool, default=True
        Fit an intercept, which is not regularised.
    class_weight : dict, "balanced" or None, default=None
        The weight of each class in the loss, and in the score of held-out samples. "balanced"
        gives all classes the same total weight.
    warm_start : bool, default=False
        Keep the fitted steps and rounds, and add rounds up to `max_iter` in all. A model of a
        single solve counts as one round; on the same samples, it is fitted anew.
    checkpoint_dir : str or path, default=None
        A folder in which finished rounds, and the tiles of a `MyrtleKernel`, are kept. The same
        fit then goes on from where it stopped.
    device : str, default="auto"
        "cpu", "cuda" or "cuda:<n>". "auto" is CUDA where there is one.
    n_jobs : int, default=None
        Run feature blocks, kernel tiles and batches as joblib tasks on this many workers, such as
        those of a Dask cluster. None works in this process, which already uses all its cores.
    random_state : int, RandomState instance or None, default=None
        Seeds the batches, the hold-outs and the augmentation.
    verbose : bool or "auto", default="auto"
        Say what the fit keeps in memory and why, and show progress bars. "auto" shows only the
        bars, for long work in a terminal or a notebook.

    Attributes
    ----------
    held_out_score_ : float
        What `score` should give on new samples: the accuracy of `held_out_predictions_`, under the
        sample weights. NaN if nothing could be held out.
    held_out_predictions_ : ndarray of the shape of y
        For each row of `X`, the prediction of a model that saw neither it, nor its group, nor a
        copy of it. NaN, or None among strings, where `held_out_mask_` is False.
    held_out_proba_ : ndarray of shape (n_samples, n_classes)
        The probabilities of those predictions.
    held_out_mask_ : ndarray of shape (n_samples,)
        The rows that were held out: all that have a weight or, in a large fit, some of them.
    held_out_, novelty_scale_, region_ : dict or None
        What those and `novelty` are computed from.
    classes_ : ndarray of shape (n_classes,)
        The labels; if multi-label, the numbers of `y`'s columns.
    multilabel_dtype_ : str or None
        The dtype of a multi-label `y`, and of the predictions.
    calibration_ : ndarray of shape (2,)
        The weights of the link from outputs to probabilities.
    class_offsets_ : ndarray of shape (n_outputs,)
        What is added to the outputs of classes, such as rare ones, that held-out samples show to
        be too low or high. It is part of `intercept_`, and not of `intercept_path_`.
    n_held_out_ : int
        The number of distinct samples on which both were learned.
    coef_ : ndarray of shape (n_outputs, n_features)
        The coefficients of a primal model. There is an output per class, or one for two classes.
    dual_coef_ : ndarray of shape (n_samples, n_outputs)
        The coefficients of a dual model.
    intercept_ : ndarray of shape (n_outputs,)
        The intercept.
    coef_path_, intercept_path_ : ndarray
        The model after each round: `(n_features or n_samples, n_iter_, n_outputs)` and
        `(n_iter_, n_outputs)`.
    X_fit_ : ndarray
        The preprocessed training samples of a dual model.
    n_iter_ : int
        The number of rounds in the model.
    validation_scores_ : ndarray
        The held-out R^2 after each round that was tried; for a single solve, at the chosen time.
        It is that of the coded classes, after shrinking the outputs by up to a half where that
        helps, and follows accuracy with far less noise. Empty if nothing was held out for it.
    flow_time_ : float
        The flow time that was used.
    nuisances_ : tuple
        The kinds of nuisance that are penalised.
    nuisance_pairs_ : dict or None
        For a dual model, the preprocessed images "before" and "after" their change.
    solver_ : str
        The kind of model, "primal" or "dual".
    kernel_ : str or callable
        The kernel that was used; a fitted clone, if it is an estimator.
    gamma_ : float
        The `gamma` that was used, which is divided by the share of the features' variance that
        `nuisances` leave. Only a kernel with a name has one.
    degree_, coef0_
        The `degree` and `coef0` that were used.
    channels_ : dict or None
        Statistics of the images' channels, unless the first step keeps its own.
    preprocess_, features_ : transformer or None
        The fitted clones.
    int8_features_ : bool
        Whether the training features were rounded to int8, for a faster Gram matrix.
    int8_origin_ : ndarray or None
        What was taken off them first.
    seed_, parameters_, has_rounds_, data_summary_, X_fingerprint_
        What a warm start needs to know of this fit.
    input_shape_ : tuple of int
        The shape of one sample.
    n_features_in_ : int
        The number of values in a sample.

    References
    ----------
    M. Vinnichenko, "A Practical Implementation of Kernel Models of Deep Learning", 2021.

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

    class_weight: Mapping[Any, float] | str | None = None

    def staged_predict(self, X: Any) -> Iterator[np.ndarray]:
        """Yield the labels predicted after each round. The features of `X` are computed once.

        Parameters
        ----------
        X : array-like of shape (n_samples, ...)

        Yields
        ------
        labels : ndarray of shape (n_samples,) or, if multi-label, (n_samples, n_classes)
        """
        return map(self._decode, self._outputs(X, slice(None)).swapaxes(0, 1))
