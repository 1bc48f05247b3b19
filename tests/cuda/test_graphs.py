"""Tests the replay of launches against a mock of torch's CUDA graph API."""

import contextlib

import torch

from torchswarm.compiler.backends.triton import graphs


def test_replayer_runs_requested_iterations_and_captures_each_graph_once(monkeypatch):
    executed_launches = []
    captured_graph_lengths = []
    # A launch goes to the last list: the graph's during a capture, and `executed_launches` otherwise.
    launch_queues = [executed_launches]

    class MockGraph:
        def capture_begin(self, capture_error_mode):
            launch_queues.append([])

        def capture_end(self):
            self.launches = launch_queues.pop()
            captured_graph_lengths.append(len(self.launches))

        def replay(self):
            executed_launches.extend(self.launches)

    def launch_iteration():
        launch_queues[-1].append("iteration")

    monkeypatch.setattr(graphs, "IS_INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", MockGraph)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    for name in ("device", "stream", "Stream"):
        monkeypatch.setattr(torch.cuda, name, contextlib.nullcontext)

    replayer = graphs.GraphReplayer(launch_iteration, torch.device("cuda", 0))
    expected_count = 0
    for iterations in (1, 0, 40, 16, 3):
        replayer(iterations)
        expected_count += iterations
        assert len(executed_launches) == expected_count
    assert captured_graph_lengths == [16, 1]
