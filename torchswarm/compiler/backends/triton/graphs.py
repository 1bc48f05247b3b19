"""Replays a fixed sequence of launches as a CUDA graph.

Python takes longer to launch a small kernel than the GPU takes to run it, and a graph avoids that overhead.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from torchswarm.compiler.backends.triton.libdevice import IS_INTERPRETED
from torchswarm.compiler.runtime.garbage_collection import disable_garbage_collection

# The iterations that are launched directly before a graph is captured. The first one compiles the kernels,
# and a short job does not need a graph. An estimate.
_WARMUP_ITERATIONS = 4
# The iterations in the long graph. A second graph of one iteration covers the remainder. An estimate.
_LONG_GRAPH_ITERATIONS = 16


class GraphReplayer:
    """Repeats the launches that `launch_iteration` makes.

    `launch_iteration` must enqueue the same kernels on the same memory every time, and must not allocate.
    """

    def __init__(
        self,
        launch_iteration: Callable[[], None],
        device: torch.device,
        long_graph_iterations: int = _LONG_GRAPH_ITERATIONS,
    ) -> None:
        self._launch_iteration = launch_iteration
        self._device = device
        self._long_graph_iterations = long_graph_iterations
        self._direct_iteration_count = 0
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}  # by the number of iterations in the graph

    def __call__(self, iterations: int = 1) -> None:
        remaining_iterations = iterations
        while remaining_iterations and not self._can_replay():
            self._launch_iteration()
            self._direct_iteration_count += 1
            remaining_iterations -= 1

        long_replay_count, short_replay_count = divmod(remaining_iterations, self._long_graph_iterations)
        if long_replay_count:
            self._replay_graph(self._long_graph_iterations, long_replay_count)
        if short_replay_count:
            self._replay_graph(1, short_replay_count)

    def _can_replay(self) -> bool:
        return (
            self._direct_iteration_count >= _WARMUP_ITERATIONS
            and self._device.type == "cuda"
            and not IS_INTERPRETED
            and not torch.cuda.is_current_stream_capturing()  # the caller's own capture needs direct launches
        )

    def _replay_graph(self, graph_iterations: int, replay_count: int) -> None:
        """Replays the graph of `graph_iterations` iterations, which is captured at its first use."""
        with torch.cuda.device(self._device):
            if graph_iterations not in self._graphs:
                self._graphs[graph_iterations] = self._capture_graph(graph_iterations)
            graph = self._graphs[graph_iterations]
            for _ in range(replay_count):
                graph.replay()

    def _capture_graph(self, iterations: int) -> torch.cuda.CUDAGraph:
        """Records the launches without running them.

        Unlike `torch.cuda.graph`, this neither synchronizes the device nor empties the allocator's cache.
        """
        graph = torch.cuda.CUDAGraph()
        # Freeing an older graph during the capture would invalidate the capture.
        with disable_garbage_collection(), torch.cuda.stream(torch.cuda.Stream(self._device)):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                for _ in range(iterations):
                    self._launch_iteration()
            finally:
                graph.capture_end()
        return graph
