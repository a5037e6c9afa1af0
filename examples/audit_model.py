"""
Auditing and capping a torchvision model
========================================

Find the true norm of each layer of a SqueezeNet, then cap them all. Its weights are random, unless
``--pretrained`` lets torchvision download the trained ones.
"""

import argparse

import matplotlib.pyplot as plt
import torch
from torchvision.models import squeezenet1_1

from sklearn_convkernel import analyze_model, project_model
from sklearn_convkernel.plot import ModelNormsDisplay

CAP = 2.5

parser = argparse.ArgumentParser(description="Audit and cap a SqueezeNet.")
parser.add_argument("--pretrained", action="store_true")
torch.manual_seed(0)
model = squeezenet1_1(weights="DEFAULT" if parser.parse_args().pretrained else None)
example = torch.zeros(1, 3, 128, 128)

before = analyze_model(model, example)
print(before)
after = analyze_model(project_model(model, example, max_norm=CAP), example)
print(f"The largest certified norm after capping: {max(row.upper for row in after):.4f}")

figure, panels = plt.subplots(1, 2, figsize=(12, 7), sharey=True, layout="constrained")
for axes, report, title in zip(panels, (before, after), ("Before", "Capped"), strict=True):
    ModelNormsDisplay.from_report(report, ax=axes)
    axes.axvline(CAP, color="black", linewidth=0.8)
    axes.set_title(title, pad=28)
panels[1].set_xlim(panels[0].get_xlim())
figure.savefig("audit_model.png")
print("Saved audit_model.png")
