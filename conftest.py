import os

import torch

os.environ["MPLBACKEND"] = "agg"
# scikit-learn skips one of its checks unless this is set before SciPy is first imported.
os.environ["SCIPY_ARRAY_API"] = "1"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
