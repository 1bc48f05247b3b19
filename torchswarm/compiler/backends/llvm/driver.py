"""Launches loop programs on the CPU: binds tensors to a launch plan, and chooses the number of threads.

This code runs in every call of a search, so work that does not depend on the tensors belongs in `LaunchPlan`.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from torchswarm.compiler.backends.llvm import chain, openmp
from torchswarm.compiler.backends.llvm.launch_plan import LaunchPlan
from torchswarm.compiler.backends.llvm.main_loop import get_main_loop
from torchswarm.compiler.backends.llvm.tables import BufferRecord, JobRecord
from torchswarm.compiler.ir.loop_program import LoopProgram
from torchswarm.compiler.runtime.steps import TensorBinding

# With fewer elements per thread, synchronization costs more than the thread saves. Chosen empirically.
_MIN_ELEMENTS_PER_THREAD = 4096
# From this many runs per thread, the threads divide the runs even if the division is uneven. Chosen
# empirically.
_BALANCED_RUNS_PER_THREAD = 4
# The iterations between two checks for an active run. A check costs about as much as an idle iteration.
_ACTIVITY_CHECK_PERIOD = 16
# A chained launch holds the GIL. With this many elements in its largest statement, that is for about a
# millisecond, and the overhead of separate launches is negligible.
_MAX_CHAINED_ELEMENTS = 2**16
# The plan cache is cleared when it exceeds this size, which bounds its memory.
_MAX_CACHED_PLANS = 512

_BUFFER_RECORD_LENGTH = len(BufferRecord._fields)
# The indices of the job record's words that a launcher sets.
_THREAD_COUNT_WORD = JobRecord._fields.index("thread_count")
_SPLITS_ROWS_WORD = JobRecord._fields.index("splits_rows")
_ITERATION_COUNT_WORD = JobRecord._fields.index("iteration_count")
_RUN_COUNT_WORD = JobRecord._fields.index("run_count")
_ROW_COUNT_WORD = JobRecord._fields.index("row_count")
_ACTIVE_ADDRESS_WORD = JobRecord._fields.index("active_address")

_plan_cache: dict[tuple[LoopProgram | int, ...], LaunchPlan] = {}


class LLVMLauncher:
    """Runs a sequence of loop programs on fixed tensors. Only one thread at a time may use a launcher."""

    def __init__(
        self,
        programs: Sequence[LoopProgram],
        bindings: Mapping[str, TensorBinding],
        active: Tensor,
        row_count: int,
    ) -> None:
        self._max_thread_count = openmp.get_max_thread_count()
        self._run_count = active.shape[0]
        self._row_count = row_count
        plan = _get_plan(programs, bindings, self._max_thread_count, self._run_count)
        self._plan = plan

        scratch = torch.empty(plan.scratch_bytes, dtype=torch.uint8, device="cpu")
        words = plan.words.copy()
        self._job_address = words.ctypes.data
        words[plan.internal_relocations] += self._job_address
        words[plan.scratch_relocations] += scratch.data_ptr()
        tensor_words = [word for name in plan.record_starts for word in _make_buffer_record(bindings[name])]
        tensor_records = np.array(tensor_words, np.int64).reshape(-1, _BUFFER_RECORD_LENGTH)
        words[plan.record_words] = tensor_records[plan.record_tensors]
        words[_RUN_COUNT_WORD] = self._run_count
        words[_ROW_COUNT_WORD] = row_count
        words[_ACTIVE_ADDRESS_WORD] = active.data_ptr()
        self._words = words.data
        # `words` holds raw pointers into these objects, so they must live as long as the launcher.
        self._referenced_objects = (scratch, active, bindings, programs)
        self._main_loop = get_main_loop()

    def __call__(self, iterations: int = 1) -> None:
        """Runs the programs `iterations` times for each run, or until the run becomes inactive."""
        plan = self._plan
        parallel_work = self._row_count * plan.row_work
        total_work = self._run_count * max(parallel_work, plan.serial_work) * iterations
        task_count = total_work // _MIN_ELEMENTS_PER_THREAD
        thread_count = 1
        splits_rows = False
        if task_count > 1:
            thread_count, splits_rows = self._choose_threads(task_count, parallel_work)

        words = self._words
        words[_THREAD_COUNT_WORD] = thread_count
        words[_SPLITS_ROWS_WORD] = splits_rows
        words[_ITERATION_COUNT_WORD] = iterations
        self._main_loop(self._job_address, thread_count)

    def create_serial_job(self, iterations: int) -> JobRecord | None:
        """Returns a launch for `chain`, or None if one iteration is large or would use several threads."""
        plan = self._plan
        parallel_work = self._row_count * plan.row_work
        total_work = self._run_count * max(parallel_work, plan.serial_work)
        task_count = total_work // _MIN_ELEMENTS_PER_THREAD
        if total_work > _MAX_CHAINED_ELEMENTS:
            return None
        if task_count > 1 and self._choose_threads(task_count, parallel_work)[0] > 1:
            return None
        job = JobRecord._make(self._words[: len(JobRecord._fields)])
        return job._replace(thread_count=1, splits_rows=0, iteration_count=iterations)

    def _choose_threads(self, task_count: int, parallel_work: int) -> tuple[int, bool]:
        """Returns the thread count, and whether the threads divide each run's rows instead of the runs.

        `parallel_work` is the number of elements in a run's largest row-parallel statement.
        """
        run_count = self._run_count
        thread_count = min(openmp.get_thread_count(task_count), self._max_thread_count)
        if run_count % thread_count != 0 and run_count < _BALANCED_RUNS_PER_THREAD * thread_count:
            # The runs divide unevenly. Divide the rows if they occupy all threads, or more than the runs do.
            row_thread_count = min(parallel_work // _MIN_ELEMENTS_PER_THREAD, thread_count)
            if row_thread_count == thread_count or row_thread_count > run_count:
                return row_thread_count, True
        return min(thread_count, run_count), False

    def rebind_tensors(self, row_count: int, tensors: Mapping[str, Tensor]) -> None:
        """Replaces the row count and the tensors' addresses. The caller must keep `tensors` alive."""
        self._row_count = row_count
        words = self._words
        words[_ROW_COUNT_WORD] = row_count
        for name, record_starts in self._plan.record_starts.items():
            for record_start in record_starts:
                words[record_start] = tensors[name].data_ptr()  # `BufferRecord.address`


def _get_plan(
    programs: Sequence[LoopProgram], bindings: Mapping[str, TensorBinding], thread_count: int, run_count: int
) -> LaunchPlan:
    subteam_count = min(thread_count, run_count)
    key: tuple[LoopProgram | int, ...] = (*programs, thread_count, subteam_count)
    plan = _plan_cache.get(key)
    if plan is None:
        if len(_plan_cache) > _MAX_CACHED_PLANS:
            _plan_cache.clear()
        plan = LaunchPlan(programs, bindings, thread_count, subteam_count)
        _plan_cache[key] = plan
    return plan


def _make_buffer_record(binding: TensorBinding) -> tuple[int, ...]:
    """Returns the fields of a `BufferRecord` as a plain tuple, which is faster to construct."""
    tensor, per_run, entry_indices, _ = binding
    if entry_indices is None:
        run_stride = tensor.stride(0) * tensor.itemsize if per_run else 0
        return tensor.data_ptr(), run_stride, 0, 0, 0
    entry_stride = tensor.stride(0) * tensor.itemsize
    run_stride = tensor.stride(1) * tensor.itemsize if per_run else 0
    return tensor.data_ptr(), run_stride, entry_indices.data_ptr(), entry_stride, tensor.shape[0] - 1


def create_launcher(
    programs: Sequence[LoopProgram], bindings: Mapping[str, TensorBinding], active: Tensor, row_count: int
) -> LLVMLauncher:
    """Returns a launcher that runs `programs` in order. `active` is an int32 flag for each run."""
    return LLVMLauncher(programs, bindings, active, row_count)


def create_chain(launches: Sequence[tuple[LLVMLauncher, int]]) -> Callable[[], None] | None:
    """Returns one native call that runs each launcher for its iterations, or None if a launch is large."""
    jobs = []
    for launcher, iterations in launches:
        job = launcher.create_serial_job(iterations)
        if job is None:
            return None
        jobs.append(job)
    return chain.create_chain(jobs, owners=launches)


def create_repeater(launch_iteration: Callable[[], None], active: Tensor) -> Callable[[int], None]:
    """Returns a function that makes the launches a given number of times, or until no run is active."""
    active_flags = active.numpy()

    def repeat_launches(iterations: int) -> None:
        for completed_iterations in range(0, iterations, _ACTIVITY_CHECK_PERIOD):
            if completed_iterations and not active_flags.any():
                return
            for _ in range(min(iterations - completed_iterations, _ACTIVITY_CHECK_PERIOD)):
                launch_iteration()

    return repeat_launches


def run_once(program: LoopProgram, row_count: int, tensors: Mapping[str, Tensor]) -> None:
    """Runs `program` once, as a single run, on contiguous tensors with any number of rows."""
    # A launcher's words and scratch memory serve one calling thread and one team size.
    key = (threading.get_ident(), torch.get_num_threads())
    launcher = program.compiled.get(key)
    if launcher is None:
        active = torch.ones(1, dtype=torch.int32, device="cpu")
        placeholder_bindings = dict.fromkeys(tensors, TensorBinding(active, per_run=False))
        launcher = LLVMLauncher([program], placeholder_bindings, active, row_count)
        program.compiled[key] = launcher
    launcher.rebind_tensors(row_count, tensors)
    launcher()
