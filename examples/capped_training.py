"""
Training under a cap
====================

A convolution's norm grows as it trains. ``cap_during_training`` projects it back every few steps,
and the weights drift in between.
"""

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from torch import nn

from sklearn_convkernel import cap_during_training, spectral_norm_bound

CAP = 3.0

digits = load_digits()
images = torch.tensor(digits.images[:, None] / 8 - 1, dtype=torch.float32)
labels = torch.tensor(digits.target)


def train(capped: bool) -> tuple[list[float], float]:
    """The second layer's norm after each step, and the accuracy on the last 597 digits."""
    torch.manual_seed(0)
    first, second = nn.Conv2d(1, 8, 3, padding=1), nn.Conv2d(8, 16, 3, stride=2, padding=1)
    model = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Flatten(), nn.Linear(256, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    if capped:
        handle = cap_during_training(model, optimizer, images[:1], max_norm=CAP, every=20)
    norms = []
    for rows in torch.randint(1200, (190, 64)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
        norms.append(spectral_norm_bound(second, input_size=8).item())
    if capped:
        handle.project()  # The cap holds only just after a projection.
        handle.remove()
        norms.append(spectral_norm_bound(second, input_size=8).item())
    return norms, (model(images[1200:]).argmax(dim=1) == labels[1200:]).float().mean().item()


figure, axes = plt.subplots(figsize=(6.5, 4), layout="constrained")
for name, capped in (("No cap", False), (f"Capped at {CAP:g}", True)):
    norms, accuracy = train(capped)
    print(f"{name}: norm {norms[-1]:.2f}, accuracy {accuracy:.1%}")
    axes.plot(norms, label=f"{name}: {accuracy:.1%} right")
axes.set(xlabel="Step", ylabel="Norm of the second convolution")
axes.legend()
figure.savefig("capped_training.png")
print("Saved capped_training.png")
