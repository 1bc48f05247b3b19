"""Runs functions of one run over a batch of runs: in kernels where possible, and otherwise in eager torch."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchswarm.compiler.frontend import sizes
from torchswarm.compiler.frontend.autocast import disable_autocast
from torchswarm.compiler.frontend.trace import trace_function
from torchswarm.compiler.ir import arrays, records
from torchswarm.compiler.ir.arrays import Array, Shape
from torchswarm.compiler.ir.loop_program import CustomKernel, LoopProgram
from torchswarm.compiler.ir.scalars import TraceError
from torchswarm.compiler.ir.schedule import schedule_loops
from torchswarm.compiler.runtime.dispatch import COMPILED_BACKENDS, get_driver
from torchswarm.compiler.runtime.trace_cache import TraceCache

_MAX_LOOPED_RUNS = 3  # up to this many runs, a Python loop is faster than `torch.vmap`; chosen empirically
_UNLIMITED_ROUNDS = 2**30
_GPU_ROUNDS_PER_WAIT = 1024  # one launch runs this many, and returns early once the counters are 0


class TensorBinding(NamedTuple):
    """Binds a leaf of one run's record to a tensor [entries, runs, ...], whose trailing axes are contiguous.

    Attributes:
        tensor: The data of all runs.
        per_run: Whether `tensor` has the axis of runs. If not, all runs share the data.
        entry: The index, int32 [runs], of the entry that each run accesses, which is clamped to the valid
            range. If it is None, `tensor` has no axis of entries.
        axes: The names of the trailing axes, as in `sizes`. It is empty if all their lengths are constant.
    """

    tensor: Tensor
    per_run: bool = True
    entry: Tensor | None = None
    axes: str = ""

    @property
    def shape(self) -> Shape:
        """The shape of one run's leaf."""
        leading_axis_count = self.per_run + (self.entry is not None)
        return tuple(self.tensor.shape[leading_axis_count:])

    def get_run_tensor(self, run: int) -> Tensor:
        """Returns the leaf of the run with the index `run`."""
        if self.entry is not None:
            return self.tensor[self.make_entry_index()][run]
        return self.tensor[run] if self.per_run else self.tensor

    def make_entry_index(self) -> tuple[Tensor, ...]:
        """Returns the index into `tensor` that selects each run's entry, or () if there are no entries."""
        if self.entry is None:
            return ()
        entry = self.entry.clamp(0, len(self.tensor) - 1)
        if not self.per_run:
            return (entry,)
        return entry, torch.arange(len(entry), device=entry.device)


@dataclass(eq=False)
class Step:
    """A function of one run's record, with the programs that have been traced from the function.

    Attributes:
        name: The step's name in messages.
        function: Returns its argument, a record, with some tensors replaced.
        when: Returns a boolean scalar that tells whether the step applies to a record. `function` must not
            change that value. If `when` is None or returns None, the step always applies.
        custom_kernel: Returns the kernel that replaces `function`, given a back end and a record of arrays.
        fused: False if the step must run in eager torch.
        user_object: A user's object that `function` calls, whose code and data may change.
        is_size_generic: False if `function` must be traced with the actual lengths of the axes.
    """

    name: str
    function: Callable[[Any], Any]
    when: Callable[[Any], Tensor | None] | None = None
    custom_kernel: Callable[[str, Any], CustomKernel] | None = None
    fused: bool = True
    user_object: object = None
    is_size_generic: bool = True

    def __post_init__(self) -> None:
        self.traces: TraceCache[LoopProgram] = TraceCache(self.name)
        # Traced with placeholder sizes, by signature. A step with a `user_object` has none.
        self.generic_programs: dict[Hashable, LoopProgram] = {}

    def evaluate_condition(self, record: object) -> Tensor | None:
        """Returns whether the step applies to `record`, or None if the step always applies."""
        return None if self.when is None else self.when(record)


class RepeatedSteps(NamedTuple):
    """Steps that each run repeats while its counter is positive, up to `max_count` times.

    If `max_count` is None, the steps must have no axis of rows, and the host waits for a GPU to finish them.
    """

    steps: tuple[Step, ...]
    counter_name: str  # of an int32 binding, which the steps must update
    max_count: int | None


class BoundKernel(NamedTuple):
    """A kernel for all runs at once. `launch` must allocate nothing, and must not wait for the device."""

    launch: Callable[[], None]


class RunBatch:
    """The tensors of a batch of runs.

    Attributes:
        record: A record with the structure that steps receive.
        bindings: The binding of each leaf of `record`, by name.
        active: An int32 tensor [runs]. Steps skip the runs whose value is 0.
        row_count: The length of the axis N, which workers may split among them, or 0.
        backend: The name of the back end.
    """

    def __init__(
        self,
        record: object,
        bindings: Mapping[str, TensorBinding],
        active: Tensor,
        row_count: int,
        backend: str,
    ) -> None:
        self.record = record
        self.bindings = bindings
        self.active = active
        self.row_count = row_count
        self.backend = backend
        # This is `TensorBinding.shape`, inlined because a short search spends measurable time here.
        leaf_types = [
            (tensor.shape[per_run + (entry is not None) :], tensor.dtype)
            for tensor, per_run, entry, _ in bindings.values()
        ]
        self._flags = record.get_flags() if isinstance(record, records.Record) else ()
        self._signature = _intern_signature((backend, row_count, self._flags, *bindings, *leaf_types))

    def get_program(self, step: Step) -> LoopProgram | None:
        """Returns the program of `step` for this batch, or None if the step must run in eager torch."""
        if self.backend not in COMPILED_BACKENDS or not step.fused:
            return None
        return step.traces.get_or_build(step.user_object, self._signature, self._build_program, step)

    @disable_autocast
    def run_eagerly(self, step: Step) -> None:
        """Applies `step` to the active runs, in eager torch."""
        _EagerStepCall(self, step).apply_step()

    @functools.cached_property
    def run_views(self) -> list[dict[str, Tensor]]:
        """The leaves without entries, of each of the first runs. A small step costs less than indexing."""
        fixed_bindings = {name: binding for name, binding in self.bindings.items() if binding.entry is None}
        return [
            {name: binding.get_run_tensor(run) for name, binding in fixed_bindings.items()}
            for run in range(min(len(self.active), _MAX_LOOPED_RUNS))
        ]

    @functools.cached_property
    def _actual_sizes(self) -> Mapping[int, int] | None:
        return sizes.map_placeholder_sizes(
            (binding.axes, binding.shape) for binding in self.bindings.values()
        )

    @functools.cached_property
    def _placeholder_shapes(self) -> dict[str, Shape]:
        return {
            name: sizes.get_placeholder_shape(binding.axes, binding.shape)
            for name, binding in self.bindings.items()
        }

    @functools.cached_property
    def _generic_signature(self) -> Hashable:
        dtypes = [binding.tensor.dtype for binding in self.bindings.values()]
        return (self.backend, self.row_count > 0, self._flags, *self._placeholder_shapes.items(), *dtypes)

    def _build_program(self, step: Step) -> LoopProgram:
        """Resizes the step's generic program if possible, and otherwise traces with the actual sizes."""
        if step.user_object is not None or not step.is_size_generic or self._actual_sizes is None:
            shapes = {name: binding.shape for name, binding in self.bindings.items()}
            return self._trace_step(step, shapes, self.row_count)
        program = step.generic_programs.get(self._generic_signature)
        if program is None:
            row_count = sizes.get_placeholder_size("N", self.row_count) if self.row_count else 0
            program = self._trace_step(step, self._placeholder_shapes, row_count)
            step.generic_programs[self._generic_signature] = program
        return program.replace_sizes(self._actual_sizes)

    def _trace_step(self, step: Step, shapes: Mapping[str, Shape], row_count: int) -> LoopProgram:
        inputs = records.map_named_leaves(
            lambda name, tensor: Array(shapes[name], tensor.dtype, name=name), self.record
        )
        if step.custom_kernel is not None:
            guard = None if step.when is None else trace_function(step.when, inputs)
            return schedule_loops({}, row_count, guard).wrap_custom_kernel(
                step.custom_kernel(self.backend, inputs)
            )

        guard, result = trace_function(
            lambda record: (step.evaluate_condition(record), step.function(record)), inputs
        )
        outputs = {}
        new_leaves = records.get_leaves(result).values()
        for (name, old), new in zip(records.get_leaves(inputs).items(), new_leaves, strict=True):
            if new is old:
                continue
            if not isinstance(new, Array) or new.shape != old.shape:
                raise TraceError(_format_shape_error(step, name, old.shape, new))
            outputs[old] = arrays.cast(new, old.dtype)
        return schedule_loops(outputs, row_count, guard, use_hints=self.backend == "llvm")


class _EagerStepCall:
    """One application of a step to a batch, in eager torch. `leaves` are a run's tensors by name."""

    def __init__(self, batch: RunBatch, step: Step) -> None:
        self._batch = batch
        self._step = step
        self._entry_indices: dict[str, tuple[Tensor, ...]] = {}
        self._tensors: dict[str, Tensor] = {}  # without the axis of entries
        self._run_axes: dict[str, int | None] = {}  # the `in_dims` of `torch.vmap`
        for name, binding in batch.bindings.items():
            entry_index = self._entry_indices[name] = binding.make_entry_index()
            self._tensors[name] = binding.tensor[entry_index] if entry_index else binding.tensor
            self._run_axes[name] = 0 if binding.per_run or entry_index else None

    def apply_step(self) -> None:
        active = self._batch.active
        is_unconditional = self._step.when is None or self._evaluate_condition(self._select_runs(0)) is None
        if len(active) <= _MAX_LOOPED_RUNS:
            runs = [run for run, is_active in enumerate(active.tolist()) if is_active]
            if not is_unconditional:
                runs = [run for run in runs if self._evaluate_condition(self._select_runs(run))]
        else:
            is_selected = active > 0
            if not is_unconditional:
                conditions = torch.vmap(self._evaluate_condition, (self._run_axes,))(self._tensors)
                assert conditions is not None
                is_selected = is_selected & conditions
            run_indices = is_selected.nonzero()[:, 0]
            if len(run_indices) > _MAX_LOOPED_RUNS:
                compute_changes = torch.vmap(self._compute_changes, (self._run_axes,), randomness="different")
                # `vmap` rejects code that branches on a value. The loop below raises any other error again.
                with contextlib.suppress(RuntimeError):
                    self._write_changes(run_indices, compute_changes(self._select_runs(run_indices)))
                    return
            runs = run_indices.tolist()
        # Nothing is written until the step has succeeded for every run.
        changes_by_run = {run: self._compute_changes(self._select_runs(run)) for run in runs}
        for run, changes in changes_by_run.items():
            self._write_changes(run, changes)

    def _select_runs(self, runs: Tensor | int) -> dict[str, Tensor]:
        """Returns the leaves of `runs`. A user's code gets copies, so that its writes have no effect."""
        leaves = {}
        if isinstance(runs, int) and runs < len(self._batch.run_views):
            leaves.update(self._batch.run_views[runs])
        for name, tensor in self._tensors.items():
            if name not in leaves:
                leaves[name] = tensor if self._run_axes[name] is None else tensor[runs]
        if self._step.user_object is None:
            return leaves
        return {name: tensor.clone() for name, tensor in leaves.items()}

    def _build_record(self, leaves: Mapping[str, Tensor]) -> object:
        return records.map_named_leaves(lambda name, _: leaves[name], self._batch.record)

    def _evaluate_condition(self, leaves: Mapping[str, Tensor]) -> Tensor | None:
        return self._step.evaluate_condition(self._build_record(leaves))

    def _compute_changes(self, leaves: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Calls the step's function for one run, and returns the leaves that the function replaced."""
        new_leaves = records.get_leaves(self._step.function(self._build_record(leaves)))
        changes = {}
        for name, new in new_leaves.items():
            old = leaves[name]
            if new is old:
                continue
            if not isinstance(new, Tensor) or new.shape != old.shape:
                raise ValueError(_format_shape_error(self._step, name, old.shape, new))
            changes[name] = new
        return changes

    def _write_changes(self, runs: Tensor | int, changes: Mapping[str, Tensor]) -> None:
        # A new value may be a view of a tensor that is about to be overwritten.
        copies = {name: new.to(self._tensors[name].dtype, copy=True) for name, new in changes.items()}
        for name, new in copies.items():
            tensor = self._batch.bindings[name].tensor
            if entry_index := self._entry_indices[name]:
                tensor[entry_index[0][runs], runs] = new
            else:
                tensor[runs] = new


@dataclass(frozen=True, slots=True)
class _Launch:
    """A launcher of the back end, and the number of iterations for which it is called."""

    launcher: Callable[[int], None]
    iterations: int

    def __call__(self) -> None:
        self.launcher(self.iterations)


def _create_chain(launches: Sequence[_Launch]) -> Callable[[], None] | None:
    return get_driver("llvm").create_chain([(launch.launcher, launch.iterations) for launch in launches])


class StepSequence:
    """Steps and traced programs that run in order on a batch. Consecutive programs share one launch.

    `inputs` are additional tensors [runs, ...], which only the traced programs among `steps` access.

    Attributes:
        is_atomic: Whether the current runner is one native call, which Ctrl-C can't interrupt.
    """

    def __init__(
        self,
        batch: RunBatch,
        steps: Sequence[Step | RepeatedSteps | LoopProgram | BoundKernel],
        inputs: Mapping[str, Tensor] | None = None,
    ) -> None:
        self._batch = batch
        self._steps = steps
        self._bindings = batch.bindings
        if inputs:
            input_bindings = {name: TensorBinding(tensor) for name, tensor in inputs.items()}
            self._bindings = {**batch.bindings, **input_bindings}
        self._user_programs: dict[Step, LoopProgram | None] = {}  # of the steps that call a user's object
        self._runner: Callable[[int], None] | None = None
        self._launches: list[_Launch] | None = None
        self._chain: Callable[[], None] | None = None
        self.is_atomic = False

    def get_runner(self) -> Callable[[int], None]:
        """Returns a function that runs the sequence a given number of times. Compiles kernels if needed."""
        if self._runner is None or (self._user_programs and self._is_stale()):
            self._runner = self._build_runner()
        return self._runner

    def get_launches(self) -> list[_Launch] | None:
        """Returns the launches of one repetition, or None unless they are CPU kernels that never change."""
        if self._runner is None:
            self.get_runner()
        return self._launches

    def get_chain(self) -> Callable[[], None] | None:
        """Returns `chain_sequences` of this sequence alone, from a cache."""
        if self._runner is None:
            self.get_runner()
        return self._chain

    def _is_stale(self) -> bool:
        return any(
            self._batch.get_program(step) is not program for step, program in self._user_programs.items()
        )

    def _build_runner(self) -> Callable[[int], None]:
        batch = self._batch
        programs: dict[Step, LoopProgram | None] = {}
        stages: list[Any] = []  # `self._steps`, with each step replaced by its program if it has one
        for item in self._steps:
            if isinstance(item, Step):
                programs[item] = batch.get_program(item)
                stages.append(programs[item] or item)
                continue
            if isinstance(item, RepeatedSteps):
                programs.update({step: batch.get_program(step) for step in item.steps})
            stages.append(item)

        calls: list[Callable[[], None]] = []
        for stage_type, group in itertools.groupby(stages, type):
            if stage_type is LoopProgram:
                calls.append(_Launch(self._build_launcher(list(group), batch.active), 1))
            elif stage_type is BoundKernel:
                calls += [kernel.launch for kernel in group]
            elif stage_type is RepeatedSteps:
                calls += [self._build_repetition(repetition, programs) for repetition in group]
            else:
                calls += [functools.partial(batch.run_eagerly, step) for step in group]
        self._user_programs = {step: programs[step] for step in programs if step.user_object is not None}
        launches = [call for call in calls if isinstance(call, _Launch)]
        if batch.backend == "llvm" and len(launches) == len(calls) and not self._user_programs:
            self._launches = launches
            self._chain = _create_chain(launches)
        is_single_launch = len(calls) == 1 and isinstance(stages[0], LoopProgram)
        self.is_atomic = is_single_launch and batch.backend == "llvm"
        if is_single_launch:
            return launches[0].launcher
        if self._chain is not None:
            calls = [self._chain]

        def run_once() -> None:
            for call in calls:
                call()

        def run_repeatedly(repeat_count: int) -> None:
            for _ in range(repeat_count):
                run_once()

        has_bound_kernel = any(isinstance(stage, BoundKernel) for stage in stages)
        if has_bound_kernel and None not in programs.values():
            return get_driver(batch.backend).create_repeater(run_once, batch.active)
        return run_repeatedly

    def _build_launcher(self, programs: list[LoopProgram], active: Tensor) -> Callable[..., None]:
        driver = get_driver(self._batch.backend)
        return driver.create_launcher(programs, self._bindings, active, self._batch.row_count)

    def _build_repetition(
        self, repetition: RepeatedSteps, programs: Mapping[Step, LoopProgram | None]
    ) -> Callable[[], None]:
        """Returns a function that runs `repetition`, with its counters as the mask of active runs."""
        counters = self._bindings[repetition.counter_name].tensor
        step_programs = [program for step in repetition.steps if (program := programs[step]) is not None]
        max_count = repetition.max_count or _UNLIMITED_ROUNDS
        if len(step_programs) == len(repetition.steps):
            if repetition.max_count is None and self._batch.backend == "triton":
                launcher = get_driver("triton").create_launcher(step_programs, self._bindings, counters, 0)
                return functools.partial(_repeat_until_done, launcher, counters)
            return _Launch(self._build_launcher(step_programs, counters), max_count)
        batch = copy.copy(self._batch)
        batch.active = counters

        def repeat_eagerly() -> None:
            for _ in range(max_count):
                if not counters.any():
                    return
                for step in repetition.steps:
                    batch.run_eagerly(step)

        return repeat_eagerly


def chain_sequences(sequences: Sequence[StepSequence]) -> Callable[[], None] | None:
    """Returns one native call that runs each of `sequences` once, and that Ctrl-C can't interrupt.

    Returns None unless all the steps are small CPU kernels, none of which calls a user's object.
    """
    launches = []
    for sequence in sequences:
        sequence_launches = sequence.get_launches()
        if sequence_launches is None:
            return None
        launches += sequence_launches
    return _create_chain(launches)


def _repeat_until_done(launcher: Callable[[int], None], counters: Tensor) -> None:
    launcher(_GPU_ROUNDS_PER_WAIT)
    while counters.any():
        launcher(_GPU_ROUNDS_PER_WAIT)


def _format_shape_error(step: Step, leaf_name: str, expected_shape: Sequence[int], value: object) -> str:
    field_name = leaf_name.rpartition(".")[2]
    actual = f"shape {list(value.shape)}" if hasattr(value, "shape") else repr(value)
    return f"{step.name} must give {field_name} as a tensor {list(expected_shape)}, but gave {actual}"


@functools.lru_cache(4096)
def _intern_signature(signature: Hashable) -> object:
    """Returns the same object for equal signatures. That object is faster to hash than a long tuple."""
    return object()
