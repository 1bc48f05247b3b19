"""Captures a torch call as a single CUDA graph."""

import torch

from experiments.benchmark.contenders.variants import TimedCall, warm_up_call


def capture_cuda_graph(call: TimedCall, device: str) -> TimedCall:
    """Warm up `call`, and return a function that replays it as one CUDA graph. On a CPU, return `call`.

    This is faster than the "reduce-overhead" mode of torch.compile, which replays a graph and copies its
    inputs at every step.
    """
    if device != "cuda":
        return warm_up_call(call)

    side_stream = torch.cuda.Stream()  # torch requires the warm-up to run on a side stream
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        call()
    torch.cuda.current_stream().wait_stream(side_stream)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()

    # The graph stores only the addresses of the tensors in the closure of `call`. The default argument
    # keeps those tensors allocated.
    def replay_graph(_keep_alive: TimedCall = call) -> object:
        graph.replay()
        return result

    return warm_up_call(replay_graph)
