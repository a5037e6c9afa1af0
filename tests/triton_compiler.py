"""Compiles the kernel launches of a fused CUDA path for a card that need not be there.

`python -m tests.triton_compiler 90 myrtle10` prints, for each launch on sm_90, its registers and
its spilled bytes.
"""

import re
import subprocess
import sys
from ast import literal_eval
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

from sklearn_convkernel.myrtle._layout import LAYOUTS, trace_layers
from sklearn_convkernel.myrtle.exact import _cuda_stages
from sklearn_convkernel.myrtle.exact._operands import ACTIVATIONS, Operand, stage_depths
from sklearn_convkernel.myrtle.features import _cuda_networks
from sklearn_convkernel.myrtle.features._windows import Windows


class Compiler:
    """Stands in for a kernel. Specialises the arguments as a launch would, and runs nothing."""

    def __init__(self, kernel, capability):
        self.kernel, self.target, self.compiled = kernel, GPUTarget("cuda", capability, 32), []

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *args, **kwargs):
        backend = make_backend(self.target)
        bind = create_function_from_signature(self.kernel.signature, self.kernel.params, backend)
        options, *source = self.kernel._pack_args(backend, kwargs, *bind(*args, **kwargs))
        source = triton.compiler.ASTSource(self.kernel, *source)
        self.compiled.append(triton.compile(source, self.target, options.__dict__))


def resources(compiled):
    with TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path])
    return [int(re.search(name + rb":(\d+)", usage)[1]) for name in (b"REG", b"STACK")]


def compile_launches(capability, architecture):
    """Each kernel launch that the features and the exact kernel make for CIFAR-sized images."""
    networks = _cuda_networks.convolve = Compiler(_cuda_networks.convolve, capability)
    pooling = _cuda_networks.pool_windows = Compiler(_cuda_networks.pool_windows, capability)
    _cuda_stages.guarded = lambda subject, device, fused, *checks: fused()
    stages = _cuda_stages.run_stage = Compiler(_cuda_stages.run_stage, capability)
    layout = LAYOUTS.get(architecture) or literal_eval(architecture)
    images, layers = torch.zeros(1, 4, 32, 32), trace_layers(layout, 4, 32, 32)
    filters = [torch.zeros(16, layer.out_channels, layer.in_channels, 3, 3) for layer in layers]
    windows = Windows.of(["mean", "quadrants", "max"], *layers[-1].output_sides)
    _cuda_networks._run_fused(images, filters, None, layers, windows)
    depths = stage_depths(tuple("pool" if isinstance(step, str) else step for step in layout))
    tables = [torch.ones(1, depth, 2, 32 >> at, 32 >> at) for at, depth in enumerate(depths)]
    for activation in ACTIVATIONS:
        operand = Operand(images, tables)
        list(_cuda_stages.run_stages(operand, operand, np.zeros((1, 2), int), activation))
    return networks.compiled + pooling.compiled + stages.compiled


if __name__ == "__main__":
    for compiled in compile_launches(int(sys.argv[1]), sys.argv[2]):
        print(compiled.name, *resources(compiled))
