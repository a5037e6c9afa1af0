"""The ConvKernelClassifier estimator."""

from collections.abc import Mapping
from typing import Any

from .._sklearn.estimator import public, with_constructor
from ..boosted._classification import Classification
from ._base import BaseConvKernel


@public
@with_constructor
class ConvKernelClassifier(Classification, BaseConvKernel):
    """Classify images in one step, with nothing to tune.

    Whitens the images, passes them through many narrow random networks that are adapted to them,
    and solves in closed form for outputs that hardly respond to focus, light or noise. First a
    pilot, with an eighth of the networks on up to 768 images, settles each parameter that is "auto"
    by leave-one-out scores.

    Images are `(n, h, w)`, `(n, h, w, c)` or `(n, c, h, w)`, and signals `(n, length, channels)`.
    Volumes are `(n, d, h, w, c)`, and are seen through `VolumeFeatures`.
    Their channels may be in any unit, and their pixels may be NaN or masked.

    Parameters
    ----------
    effort : float, default=1.0
        A factor on the number of networks, and so on the time. More gains a little accuracy.
    pretrained : str, path, torch module or PretrainedFeatures, default=None
        A network, as `PretrainedFeatures` takes it, whose features get a linear model of their own.
        The two members are weighed on held-out images. Only a name here downloads anything.
    nuisances : "auto", list or None, default="auto"
        Changes of an image to which the model should not respond: any of "focus", "exposure",
        "noise", "colour", "geometry" and "compression", and functions of one float image
        `(channels, height, width)`. "auto" takes each named kind unless held-out images show that
        it carries the label.
    invariance : {"auto", None, "flip", "dihedral"}, default="auto"
        Give the same result for an image and its left-right mirror image, or for all eight of
        its rotations and reflections.
    windows : "auto", str or tuple of str, default="auto"
        Any of "mean", "quadrants" and "max", as in `MyrtleRandomFeatures`. The mean suits
        textures, the quadrants centred objects, and the maximum small marks.
    whiten : bool or "auto", default="auto"
        Whether to begin with a `ZCATransformer`.
    outliers : {"auto", "compress", "keep"}, default="auto"
        Whether values far outside a channel's usual range are faults, as hot pixels are, or signal,
        as the flux of a star is.
    stride : bool or "auto", default="auto"
        Whether the first layer skips every other row and column, which saves about two
        thirds of the networks' time and can miss small marks. "auto" tries it from 112 pixels on.
    kernel : {"auto", "linear", "rbf"}, default="auto"
        The kernel on the features. "rbf" is close to an exponential of their cosine. It makes the
        model keep its training images, and "auto" takes it from 8,000 images on.
    class_weight : dict, "balanced" or None, default=None
        The weight of each class in the loss and in the pilot's scores. "balanced" gives all
        classes the same total weight.
    spatial_dims : {None, 2, 3}, default=None
        3 reads four axes as volumes `(n, d, h, w)`, such as z-stacks. None takes only five axes for
        volumes: `(n, d, h, w, c)` or `(n, c, d, h, w)`.
    keep_depth : bool or "auto", default="auto"
        Whether it matters how deep in a volume an object lies. "auto" needs clear evidence of that.
    slabs : bool or "auto", default="auto"
        Whether a volume is seen in slabs, with their extremes, which shows small and thin things.
        False takes only its three mean projections, and gives those seven times the networks.
    image_shape : tuple of int, default=None
        For flat rows, the argument of `row.reshape`. Without it, a row of up to 32 values is
        one pixel with that many channels, and a wider row is refused.
    data_format : {"auto", "channels_first", "channels_last"}, default="auto"
        "auto" takes as channels the one end axis that has size 1, 3 or 4, or lies beside two equal
        sides. Where those rules disagree or say nothing, it raises.
    device : str, default="auto"
        "cpu", "cuda" or "cuda:<n>". "auto" is CUDA where there is one.
    n_jobs : int, default=None
        Run the final fit's features as joblib tasks on this many workers, such as those of a Dask
        cluster. None works in this process, which already uses all its cores.
    random_state : int, RandomState instance or None, default=None
        Seeds the networks and the hold-outs.
    verbose : bool or "auto", default="auto"
        Show progress bars. "auto" does so for long work in a terminal or a notebook.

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
    held_out_, novelty_scale_ : dict or None
        What those and `novelty` are computed from.
    classes_ : ndarray of shape (n_classes,)
        The labels.
    nuisances_ : tuple
        The kinds of nuisance that are penalised.
    invariance_ : str or None
        The invariance that was used.
    windows_ : tuple of str
        The windows that were used.
    whiten_, stride_, keep_depth_, slabs_ : bool
        What was chosen for those parameters.
    outliers_, kernel_ : str
        The treatment of outliers and the kernel that were used.
    pilot_scores_ : list of dict
        Each candidate that the pilot tried, by the names of the parameters. Its "score" is
        the leave-one-out R^2 of the coded classes.
    estimator_, pretrained_estimator_ : BoostedExpmKernelClassifier or None
        The members on the random and on the pretrained networks, with their steps as `preprocess_`
        and `features_`. One that adds nothing to the other is None.
    member_weights_ : dict
        The weights, which sum to 1, of the outputs of "random" and of any "pretrained" member.
    calibration_, class_offsets_, n_held_out_
        As in the members, for their weighted sum.
    input_shape_ : tuple of int
        The shape of one image.
    n_features_in_ : int
        The number of values in an image.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from sklearn_convkernel import ConvKernelClassifier
    >>> images, labels = load_digits().images[:600], load_digits().target[:600]
    >>> model = ConvKernelClassifier(random_state=0).fit(images[::2], labels[::2])
    >>> model.score(images[1::2], labels[1::2]) > 0.95
    True
    """

    class_weight: Mapping[Any, float] | str | None = None
