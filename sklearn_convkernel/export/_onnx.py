"""A fitted model as one ONNX file, which knows its classes."""

import json
import os
import warnings
from typing import Any

import numpy as np
import torch

from .._runtime.extras import import_extra

# Protocol buffers hold no more, and the graph needs some room.
_MOST_BYTES = 2**31 - 2**26


def write_onnx(
    module: Any,
    shape: tuple[int, ...],
    classes: np.ndarray | None,
    is_multilabel: bool,
    path: str | os.PathLike,
) -> None:
    """`module` is an `ExportedModel` whose first output is the scores."""
    onnx = import_extra("onnx", "onnx")
    import_extra("onnxscript", "onnx")
    if (n_bytes := sum(at.nbytes for at in module.state_dict().values())) > _MOST_BYTES:
        raise ValueError(
            f"This model has {n_bytes / 1e9:.1f} GB of weights, and one ONNX file holds 2. Use "
            "kernel='linear', or export to_torch() yourself with external data."
        )
    example = torch.zeros(2, *shape, dtype=torch.float64 if module.reads_wide else torch.float32)
    names = ["predictions" if classes is None else "scores", *module.output[1:]]
    # The exporter warns of its own use of torch.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program: Any = torch.onnx.export(
            module,
            (example,),
            input_names=["samples"],
            output_names=names,
            dynamic_shapes=({0: "n_samples"},),
            verbose=False,
        )
    model = program.model_proto
    for node in model.graph.node:
        # They hold the paths of the source files on this machine.
        del node.metadata_props[:]
    if classes is not None:
        _add_labels(onnx, model, classes, is_multilabel)
    onnx.save_model(model, os.fspath(path), format="protobuf")


def _add_labels(onnx: Any, model: Any, classes: np.ndarray, is_multilabel: bool) -> None:
    """Put the predicted labels in place of the output "scores"."""
    graph, node = model.graph, onnx.helper.make_node
    is_number = classes.dtype.kind in "biuf"
    labels = classes if is_number else np.array([*map(str, classes)], object)
    model.metadata_props.add(key="classes", value=json.dumps(labels.tolist()))
    labels = np.arange(2) if is_multilabel else labels
    graph.initializer.append(onnx.numpy_helper.from_array(labels, "classes"))
    if len(labels) == 2:
        graph.node.append(node("Neg", ["scores"], ["against"]))
        graph.node.append(node("Greater", ["scores", "against"], ["is_positive"]))
        graph.node.append(node("Cast", ["is_positive"], ["chosen"], to=onnx.TensorProto.INT64))
    else:
        graph.node.append(node("ArgMax", ["scores"], ["chosen"], axis=1, keepdims=0))
    graph.node.append(node("Gather", ["classes", "chosen"], ["labels"]))
    shape = ["n_samples", *[len(classes)] * is_multilabel]
    kind = graph.initializer[-1].data_type
    graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("labels", kind, shape))
