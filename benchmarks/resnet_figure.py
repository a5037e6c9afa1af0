"""Prints the norms of a trained ResNet-18, and draws resnet18.png for the manual."""

from resnet import EXAMPLE, load_resnet

from sklearn_convkernel import analyze_model
from sklearn_convkernel.plot import ModelNormsDisplay

report = analyze_model(load_resnet(), EXAMPLE)
print(report)
ModelNormsDisplay.from_report(report).figure_.savefig("resnet18.png", dpi=100, bbox_inches="tight")
