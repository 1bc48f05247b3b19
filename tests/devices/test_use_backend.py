"""The scope of a `use_backend` block."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import torchswarm as ts
from torchswarm.compiler.runtime.dispatch import CPU, get_backend


def test_overlapping_blocks_in_two_threads_are_independent():
    worker_block = ts.use_backend("triton")
    with ThreadPoolExecutor(1) as worker:

        def get_main_and_worker_backends():
            return get_backend(CPU), worker.submit(get_backend, CPU).result()

        with ts.use_backend("eager"):
            assert get_main_and_worker_backends() == ("eager", "llvm")
            worker.submit(worker_block.__enter__).result()
            assert get_main_and_worker_backends() == ("eager", "triton")
        assert get_main_and_worker_backends() == ("llvm", "triton")
        worker.submit(worker_block.__exit__, None, None, None).result()
        assert get_main_and_worker_backends() == ("llvm", "llvm")


def test_generators_can_exit_blocks_in_any_order():
    def yield_inside_block(backend):
        with ts.use_backend(backend):
            yield

    first = yield_inside_block("eager")
    second = yield_inside_block("triton")
    next(first)
    next(second)
    first.close()
    assert get_backend(CPU) == "triton"
    second.close()
    assert get_backend(CPU) == "llvm"


def test_unknown_backend_is_rejected_on_entry():
    with pytest.raises(ValueError, match="cupy"), ts.use_backend("cupy"):
        pass
