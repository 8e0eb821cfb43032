"""A trace holds no element that the step did not read, in any framework."""

import subprocess
import sys

import numpy as np
import pytest

from helpers import first_finding

SECRET = np.float32(12345.678)
PROGRAM = """
import numpy as np, nanhunt
{set_up}
table = np.ones((64, 3), "float32")
table[:, 1], table[5, 2] = {secret}, -1
table = convert(table)
step = lambda x: log(x[:, 0] * x[:, 2])
with nanhunt.record("trace.h5") as trace:
    trace.output("result", compile(step)(table))
"""
SET_UPS = {
    "torch": "from torch import log, from_numpy as convert; compile = lambda step: step",
    "tensorflow": "from tensorflow import constant as convert, function as compile, math\n"
    "log = math.log",
    "jax": "from jax import jit as compile; from jax.numpy import log, asarray as convert",
}


@pytest.mark.parametrize("framework", SET_UPS)
def test_a_column_between_two_that_were_read_is_left_out(framework, tmp_path):
    program = PROGRAM.format(set_up=SET_UPS[framework], secret=SECRET)
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert first_finding(tmp_path / "trace.h5")["cause"] == "log-of-nonpositive"
    assert SECRET.tobytes() not in (tmp_path / "trace.h5").read_bytes()
