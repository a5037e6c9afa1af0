import os
import subprocess
import sys

from sklearn_convkernel._runtime.vectors import LANES

SCRIPT = """
import numpy as np
from sklearn_convkernel._runtime.vectors import LANES
from sklearn_convkernel.myrtle.exact._cpu_kernel import run_jobs
from sklearn_convkernel.myrtle.features._cpu_kernel import run_lanes
from tests.exact.test_values import assert_every_path_gives_the_definition
from tests.myrtle.test_fused import NEW_STEPS, assert_backends_agree

random = np.random.default_rng(0).standard_normal
assert_backends_agree(random((11, 3, 9, 7)), (1, 1, "pool", 3, 1, 4, "pool", 5), n_components=99)
assert_backends_agree(random((9, 3, 9, 7)), (1, "blur", 3, "stride"), n_components=99, **NEW_STEPS)
for width, activation in ((5, "relu"), (13, "gaussian"), (19, "gaussian"), (35, "relu")):
    images = random((3, 2, 3, width))
    assert_every_path_gives_the_definition(images, (1, 1, "pool", 1), activation, bias=0.3)
print(LANES, len(run_lanes.stats.cache_hits), len(run_jobs.stats.cache_hits))
"""


def test_narrower_vector_units_agree_and_compiled_code_is_cached(tmp_path):
    def start(features):
        settings = {
            "CPU_NAME": "generic",
            "CPU_FEATURES": features,
            "CACHE_DIR": str(tmp_path / features),
        }
        environment = os.environ | {f"NUMBA_{name}": value for name, value in settings.items()}
        command = [sys.executable, "-c", SCRIPT]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)

    lanes = {"": 4} | ({"+avx,+avx2,+fma": 8} if LANES > 8 else {})
    printed = [process.communicate()[0] for process in [*map(start, lanes)]]
    assert printed == [f"{count} 0 0\n" for count in lanes.values()]
    assert start("").communicate()[0] == "4 1 1\n"
