"""Behavior that needs a new process: imports, global state, forks and restrictions on machine code."""

import os
import sys

import pytest

from tests.compiler.subprocesses import run_python


def test_import_and_search_have_no_side_effects(tmp_path):
    code = """
import logging, random, sys, numpy as np, torch
def get_global_state():
    return (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate(),
            logging.root.handlers[:], logging.root.level, torch.get_num_threads(), torch.get_default_dtype())
# Whether this notice appears depends on timing.
logging.getLogger("torchswarm.compiler.runtime.compilation_notice").disabled = True
initial_state = get_global_state()
import torchswarm as ts
assert "llvmlite" not in sys.modules
ts.minimize(ts.functions.sphere.shifted(3).rotated(3), [(-1, 1)] * 3, iterations=30, seed=None)
ts.PolicyTask("pendulum_swingup").to_module(torch.ones(41))
assert get_global_state() == initial_state
print([name for name in ("evotorch", "hydra", "wandb", "gymnasium", "matplotlib") if name in sys.modules])
"""
    assert run_python(code, cwd=tmp_path) == ("[]", "")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_kernels_run_in_forked_child():
    code = """
import os, torch, torchswarm as ts
torch.set_num_threads(2)
points = torch.ones(4000, 50)
ts.functions.sphere(points)
if os.fork() == 0:
    os._exit(int(ts.functions.sphere(points)[-1]))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    stdout, _ = run_python(code)
    assert stdout == "50"


def test_kernels_are_correct_on_processor_without_wide_vectors(tmp_path):
    code = """
import torch, torchswarm as ts
function = ts.functions.griewank.shifted(19).rotated(19)
points = torch.linspace(-90, 90, 57).double().view(3, 19)
torch.testing.assert_close(function(points), function.reference(points))
print("equal")
"""
    stdout, _ = run_python(code, TORCHSWARM_CPU="x86-64", TORCHSWARM_CACHE=str(tmp_path))
    assert stdout == "equal"


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
def test_denied_executable_memory_gives_eager_torch():
    code = """
import ctypes, sys
PR_SET_MDWE = 65
PR_MDWE_REFUSE_EXEC_GAIN = 1
if ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, (PR_MDWE_REFUSE_EXEC_GAIN, 0, 0, 0))):
    print("unsupported")
    sys.exit()
import torch, torchswarm as ts
task = ts.PolicyTask("pendulum_swingup", steps=3)
task(torch.ones(task.dim))
print(ts.minimize(ts.fuse(lambda x: x.sum(-1)), [(1, 2)] * 2, iterations=30, topology="global").fun < 2.1)
"""
    stdout, stderr = run_python(code)
    if stdout == "unsupported":
        pytest.skip("needs Linux 6.3 or later")
    assert stdout == "True"
    assert "denies executable memory" in stderr
