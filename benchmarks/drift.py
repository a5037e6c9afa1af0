"""Accuracy when the camera drifts: the one-step estimator, a fast CNN and frozen DINOv2.

All are trained on clean images, the CNN for twice our time to fit and predict. The drifts are mild
changes of the first test images, and those of kinds that our penalty lacks are reported apart.
The rivals get one seed.
"""

from collections import defaultdict
from io import BytesIO

import numpy as np
import torch
from common import (
    Data,
    fit_and_call,
    is_regression,
    one_step,
    print_header,
    print_row,
    score,
    small_sets,
    timed,
)
from fast_cnn import N_VIEWS, cnn_outputs
from frozen import frozen_dinov2
from PIL import Image
from reporting import calibration_error
from scipy.ndimage import gaussian_filter, median_filter, uniform_filter1d
from torch.nn.functional import affine_grid, grid_sample

N_IMAGES, N_IMAGES_FOR_DINOV2 = 400, 50
KNOWN = ("blur", "dim", "gamma", "noise", "JPEG", "zoom")
OTHER = ("motion", "stripes", "dead pixels", "denoised")


def jpeg(image: np.ndarray) -> np.ndarray:
    Image.fromarray(image.squeeze()).save(file := BytesIO(), "JPEG", quality=60)
    return np.asarray(Image.open(file)).reshape(image.shape)


def zoomed(images: np.ndarray) -> np.ndarray:
    cos, sin = np.cos(np.radians(5)) / 1.1, np.sin(np.radians(5)) / 1.1
    planes = torch.from_numpy(images).permute(0, 3, 1, 2)
    matrices = torch.tensor([[cos, -sin, 0], [sin, cos, 0]]).expand(len(images), 2, 3)
    grid = affine_grid(matrices, planes.shape, align_corners=False)
    return grid_sample(planes, grid, "bicubic", "reflection", False).permute(0, 2, 3, 1).numpy()


def drifted(images: np.ndarray) -> np.ndarray:
    """The uint8 images as they are, and under each of `KNOWN` and `OTHER`."""
    x, random = images.astype(float), np.random.RandomState(1)
    versions = [
        x,
        gaussian_filter(x, (0, 0.6, 0.6, 0)),
        0.7 * x,
        255 * (x / 255) ** 0.75,
        x + 0.1 * x.std() * random.standard_normal(x.shape),
        np.stack([*map(jpeg, images)]),
        zoomed(x),
        (x + uniform_filter1d(x, 3, axis=2)) / 2,
        x + 0.08 * x.std() * random.standard_normal((*x.shape[:2], 1, 1)),
        np.where(random.rand(*x.shape[:3], 1) < 0.003, 0, x),
        (x + median_filter(x, (1, 3, 3, 1))) / 2,
    ]
    return np.rint(versions).clip(0, 255).astype(np.uint8)


def compare(data: Data, n_seeds: int, with_dinov2: bool) -> tuple[dict[str, np.ndarray], float]:
    """Each model's score on all the clean images and its change under each drift; our worst error
    of calibration under the drifts of `KNOWN`."""
    versions, rows, errors = drifted(data.x_test[:N_IMAGES]), defaultdict(list), []

    def note(name: str, clean: np.ndarray, changed: np.ndarray) -> None:
        parts = np.split(changed, len(versions) - 1)
        few = data._replace(y_test=data.y_test[: len(parts[0])])
        before = score(clean[: len(parts[0])], few)
        rows[name].append([score(clean, data), *(score(part, few) - before for part in parts)])

    new = np.concatenate(versions[1:])
    for seed in range(n_seeds):
        model, method = (
            one_step(data, random_state=seed),
            "predict" if is_regression(data) else "predict_proba",
        )
        clean, seconds = timed(fit_and_call, model, data, method)
        note("one step", clean, changed := getattr(model, method)(new))
        if not is_regression(data):
            parts = np.split(changed, len(versions) - 1)[: len(KNOWN)]
            errors.append([calibration_error(part, data.y_test[: len(part)]) for part in parts])
    both = np.concatenate([data.x_test, new])
    theirs = cnn_outputs(*data[:2], both, N_VIEWS[model.invariance_], 2 * seconds, seed)
    note("CNN", *np.split(theirs, [len(data.x_test)]))
    if with_dinov2:
        clean = fit_and_call(rival := frozen_dinov2(is_regression(data)), data)
        note("DINOv2", clean, rival.predict(np.concatenate(versions[1:, :N_IMAGES_FOR_DINOV2])))
    return {name: np.mean(own, axis=0) for name, own in rows.items()}, np.mean(
        errors or [[np.nan]], axis=0
    ).max()


def main() -> None:
    sets, options = small_sets(__doc__, no_dinov2="leave the slowest rival out")
    print_header("data", "model", "clean", "known", "other", *KNOWN, *OTHER, "calibration error")
    for name, data in sets.items():
        rows, error = compare(data, options.seeds, not options.no_dinov2)
        for model, (clean, *changes) in rows.items():
            means = map(np.mean, np.split(changes, [len(KNOWN)]))
            cells = (f"{value:.1f}" for value in (clean, *means, *changes))
            print_row(name, model, *cells, f"{error:.3f}" * (model == "one step"))


if __name__ == "__main__":
    main()
