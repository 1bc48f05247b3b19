"""Generates the Triton module that connects a network's traced programs to the handwritten functions."""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType

import triton

from torchswarm.compiler.backends.triton import kernel, primitives
from torchswarm.policies.cuda.batch import INTEGER_PARAMETERS, POINTER_PARAMETERS, BatchParameters
from torchswarm.policies.traces import StepTraces
from torchswarm.policies.transition import EpisodeState, TracedProgram


class RolloutModuleBuilder:
    """Collects the functions of one module.

    Attributes:
        argument_bits: The run-time arguments of all the programs that have been added.
    """

    def __init__(self) -> None:
        self.argument_bits: list[int] = []
        self._source = ""

    def add_program(self, name: str, traced: TracedProgram) -> None:
        """Defines the function `name`, whose first parameter is a kernel's tuple `arguments`."""
        first_argument = len(self.argument_bits)
        nodes = tuple(
            node._replace(value=first_argument + node.value) if node.op == "argument" else node
            for node in traced.program.nodes
        )
        self._source += primitives.emit_program(name, traced.program._replace(nodes=nodes))
        self.argument_bits += [argument.bits for argument in traced.arguments]

    def add_step_traces(self, traces: StepTraces) -> None:
        """Defines the functions `compute_inputs`, `apply_activation` and `apply_outputs`."""
        self.add_program("compute_inputs", traces.observation)
        self.add_program("apply_activation", traces.activation)
        self.add_program("apply_outputs", traces.step)

    def add_function(self, name: str, parameters: Sequence[str], body: Sequence[str]) -> None:
        self._source += primitives.emit_function(name, parameters, body)

    def add_kernel(
        self, name: str, body: Sequence[str], pointers: Sequence[str] = (), integers: Sequence[str] = ()
    ) -> None:
        """Defines a kernel in whose `body` the variables `batch` and `arguments` are defined.

        All programs must have been added. `get_kernel_arguments` returns the values of the parameters.
        """
        argument_names = [f"argument{index}" for index in range(len(self.argument_bits))]
        prologue = [
            f"batch = BatchParameters({', '.join(BatchParameters._fields)})",
            # The last element only prevents an empty tuple.
            f"arguments = {primitives.format_tuple([*argument_names, 'rollout_count'])}",
        ]
        self._source += kernel.emit_kernel(
            name,
            [*POINTER_PARAMETERS, *pointers],
            [*INTEGER_PARAMETERS, *argument_names, *integers],
            [*prologue, *body],
        )

    def get_kernel_arguments(
        self, batch: BatchParameters, pointers: Sequence[object] = (), integers: Sequence[int] = ()
    ) -> tuple[object, ...]:
        """Returns the arguments for a kernel that `add_kernel` has defined."""
        pointer_count = len(POINTER_PARAMETERS)
        return (*batch[:pointer_count], *pointers, *batch[pointer_count:], *self.argument_bits, *integers)

    def load_module(self, *functions: triton.JITFunction) -> ModuleType:
        """Executes the source, which may call the handwritten `functions` by name."""
        functions_by_name = {function.fn.__name__: function for function in functions}
        return kernel.load_module(
            self._source, BatchParameters=BatchParameters, EpisodeState=EpisodeState, **functions_by_name
        )
