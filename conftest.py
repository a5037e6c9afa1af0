import os

import torch
from threadpoolctl import threadpool_limits

os.environ["MPLBACKEND"] = "agg"
# scikit-learn skips one of its checks unless this is set before SciPy is first imported.
os.environ["SCIPY_ARRAY_API"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    # The tests' processes share the cores, and so do those that they start.
    os.environ["OMP_NUM_THREADS"] = "1"
    threadpool_limits(1)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
