"""The handling of the GPU that the benchmark's and the tests' processes share."""

import torch

from torchswarm.compiler.runtime import dispatch
from torchswarm.devices import self_test


def disable_first_use_check() -> None:
    """Make torchswarm use its kernels without first comparing them with eager torch.

    One of the CUDA tests runs that comparison. Otherwise every process would repeat it, and after a failure
    would test and time eager torch instead of the kernels.
    """
    dispatch.triton_checks.remove(self_test.find_triton_fault)


def is_context_corrupted() -> bool:
    """Return whether an earlier fault, such as an invalid memory access, makes every CUDA call fail."""
    if not torch.cuda.is_initialized():
        return False
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False
