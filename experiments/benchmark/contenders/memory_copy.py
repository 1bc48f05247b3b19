"""A copy of a tensor that is far larger than any cache, which measures the device's memory bandwidth."""

import torch

from experiments.benchmark.contenders.variants import TimedCall, Variants, warm_up_call
from experiments.benchmark.workloads import Workload

_TENSOR_BYTES = 2**30
_COPIES_PER_CALL = 10
BYTES_TRANSFERRED_PER_CALL = 2 * _TENSOR_BYTES * _COPIES_PER_CALL  # each byte is read once and written once


def build_variants(workload: Workload) -> Variants:
    def prepare_call() -> TimedCall:
        element_count = _TENSOR_BYTES // torch.float32.itemsize
        source = torch.rand(element_count, dtype=torch.float32, device=workload.device)
        destination = torch.empty_like(source)

        def copy_tensor() -> None:
            for _ in range(_COPIES_PER_CALL):
                destination.copy_(source)

        return warm_up_call(copy_tensor)

    return {"": prepare_call}
