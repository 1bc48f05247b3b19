"""The pendulum swing-up in plain torch, with steps under torch.compile and an episode as one CUDA graph."""

import torch

from experiments.benchmark.contenders.cuda_graph import capture_cuda_graph
from experiments.benchmark.contenders.formulas import (
    Layers,
    PendulumArrays,
    WeightLayout,
    initialize_pendulum,
    step_pendulum,
    unpack_layers,
)
from experiments.benchmark.contenders.variants import (
    TimedCall,
    VariantOptions,
    Variants,
    build_named_variants,
)
from experiments.benchmark.workloads import RolloutWorkload

# The "lanes" layout has one term per input, which makes wider layers slow in Inductor. Chosen empirically.
_MAX_LANE_LAYOUT_WIDTH = 32
# The largest network for which the "scalars" layout is tried on a GPU. Chosen empirically.
_MAX_SCALAR_LAYOUT_PARAMETERS = 50


def build_variants(workload: RolloutWorkload) -> Variants:
    layout = "lanes" if max(workload.hidden_sizes) <= _MAX_LANE_LAYOUT_WIDTH else "rows"
    option_sets: list[VariantOptions] = [{"layout": layout}]
    if workload.device == "cuda":
        # These variants launch fewer, longer kernels. On a CPU they only increase the compilation time.
        if workload.parameter_count <= _MAX_SCALAR_LAYOUT_PARAMETERS:
            option_sets.append({"layout": "scalars", "unroll": 4})
        else:
            option_sets.append({"layout": "rows"})
    return build_named_variants(_prepare_call, workload, option_sets)


def _prepare_call(workload: RolloutWorkload, layout: WeightLayout, unroll: int = 1) -> TimedCall:
    """`unroll` is the number of steps that are compiled together, and must divide `workload.step_count`."""
    weights = torch.from_numpy(workload.generate_weights()).to(workload.device)

    def run_steps(state: PendulumArrays, layers: Layers) -> PendulumArrays:
        for _ in range(unroll):
            state = step_pendulum(torch, state, layers, layout)
        return state

    torch.compiler.reset()  # earlier workloads would count toward the recompilation limit
    run_compiled_steps = torch.compile(run_steps, fullgraph=True, dynamic=False)

    @torch.no_grad()
    def run_episodes() -> torch.Tensor:
        strided_layers = unpack_layers(weights, workload.layer_sizes, layout)
        layers = [(weight.contiguous(), bias.contiguous()) for weight, bias in strided_layers]
        state = initialize_pendulum(torch, weights[:, 0])
        for _ in range(workload.step_count // unroll):
            state = run_compiled_steps(state, layers)
        return state.total_reward / workload.step_count

    return capture_cuda_graph(run_episodes, workload.device)
