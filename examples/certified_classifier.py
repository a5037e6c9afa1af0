"""
A classifier with certified accuracy
====================================

Every layer has norm 1, so the scores change no faster than the image does. ``certified_radius``
turns the gap between them into a distance within which no attack can change the label. This runs
on digits; ``benchmarks/certified_accuracy.py`` runs the same code on CIFAR-10.
"""

from collections.abc import Callable, Iterable

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

from sklearn_convkernel import certified_radius, lipschitz_bound, spectral_norm
from sklearn_convkernel.nn import MaxMin, margin_loss


def build(images: torch.Tensor, width: int) -> nn.Module:
    """Patches that do not overlap have exact certificates, so evaluation mode loses no gain."""
    patch = images.shape[-1] // 8
    model = nn.Sequential(
        *(nn.Conv2d(images.shape[1], width, patch, stride=patch), MaxMin()),
        *(nn.Conv2d(width, width, 1), MaxMin()),
        *(nn.Conv2d(width, 2 * width, 2, stride=2), MaxMin(), nn.Flatten()),
        *(nn.Linear(32 * width, 6 * width), MaxMin()),
        *(nn.Linear(6 * width, 6 * width), MaxMin()),
        nn.Linear(6 * width, 10),
    )
    with torch.no_grad():
        for layer in model:
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.orthogonal_(layer.weight)
                layer.bias.zero_()
        model[0].bias -= model[0](images[:100]).mean(dim=(0, 2, 3))
    return model


@torch.no_grad()
def orthogonal_step(weight: torch.Tensor, momentum: torch.Tensor, rate: float) -> None:
    """Muon's step, of one length in every direction. Then one towards an orthogonal weight."""
    step = momentum.lerp_(weight.grad.flatten(1), 0.1) / momentum.norm()
    for _ in range(3):
        gram = step @ step.T
        step = 3.4445 * step + (2.0315 * gram @ gram - 4.775 * gram) @ step
    (matrix := weight.view(len(weight), -1)).sub_(rate * step)
    matrix += 0.3 * (matrix - matrix @ matrix.T @ matrix)


def train(
    model: nn.Module,
    batch: Callable[[], tuple[torch.Tensor, torch.Tensor]],
    shares: Iterable[float],
) -> None:
    """A step for each of `shares`, which go from 0 to 1."""
    momenta = {at: torch.zeros_like(at).flatten(1) for at in model.parameters() if at.ndim > 1}
    of_biases = torch.optim.Adam(at for at in model.parameters() if at.ndim == 1)
    for share in shares:
        (images, labels), rate = batch(), min(0.05 + 20 * share, 1 - share)
        model.zero_grad()
        margin_loss(model(images), labels).backward()
        of_biases.param_groups[0]["lr"] = 0.003 * rate
        of_biases.step()
        for weight, momentum in momenta.items():
            orthogonal_step(weight, momentum, 0.06 * rate)
    model.eval().requires_grad_(False)


def count_changed_labels(model: nn.Module, images: torch.Tensor, radii: torch.Tensor) -> int:
    """Projected gradient descent on the gap between the two best scores."""
    labels, moves = model(images).argmax(dim=1, keepdim=True), torch.zeros_like(images)
    changed = torch.zeros(len(images), dtype=torch.bool)
    for _ in range(20):
        scores = model(images + moves.requires_grad_() * radii.view(-1, 1, 1, 1))
        gaps = scores.gather(1, labels)[:, 0] - scores.scatter(1, labels, -torch.inf).amax(dim=1)
        changed |= gaps < 0
        [slopes] = torch.autograd.grad(gaps.sum(), moves)
        steps = functional.normalize(slopes.flatten(1)).view_as(moves) / 2
        moves = (moves.detach() - steps).renorm(2, 0, 1)
    return int(changed.sum())


if __name__ == "__main__":
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32)
    labels = torch.tensor(digits.target)
    model = spectral_norm(build(images[::2], width=8), images[:1], max_norm=1.0)
    train(model, lambda: (images[::2], labels[::2]), torch.linspace(0, 1, 80).tolist())

    images, labels = images[1::2], labels[1::2]
    radii, is_right = certified_radius(model, images), model(images).argmax(dim=1) == labels
    certified = (is_right & (radii > 0.25)).float().mean()
    changed = {share: count_changed_labels(model, images, share * radii) for share in (1, 2)}
    print(f"Lipschitz bound: {lipschitz_bound(model, images[:1]):.4f}")
    print(
        f"Accuracy: {is_right.float().mean():.1%}; certified at a radius of 0.25: {certified:.1%}"
    )
    print(f"Labels that an attack changes: {changed[1]} within the radii, {changed[2]} at twice")

    figure, axes = plt.subplots(figsize=(6.5, 4), layout="constrained")
    distances = torch.linspace(0, radii.max(), 100)
    axes.plot(distances, 100 * (is_right & (radii > distances[:, None])).float().mean(dim=1))
    axes.set(xlabel="Radius, for pixels from 0 to 1", ylabel="Certified accuracy, %", ylim=(0, 100))
    figure.savefig("certified_classifier.png")
    print("Saved certified_classifier.png")
