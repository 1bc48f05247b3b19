"""User-defined controllers and topologies, whose invalid values must be rejected before a kernel runs."""

import math
import pickle

import pytest
import torch

import torchswarm as ts
from torchswarm.swarm.topologies import TOPOLOGIES

BOUNDS = [(-5, 5)] * 3
sphere = ts.functions.sphere


@pytest.fixture(params=["llvm", "eager"], autouse=True)
def backend(request):
    with ts.use_backend(request.param):
        yield


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        (torch.zeros(1).long(), r"shape \[3\], one per run, not \[1\]"),
        (torch.zeros(40).long(), r"not \[40\]"),
        (torch.zeros(3, 1).long(), r"not \[3, 1\]"),
        (torch.tensor(0), r"not \[\]"),
        (torch.zeros(3), "not torch.float32"),
        (torch.zeros(3).bool(), "not torch.bool"),
        (None, "not NoneType"),
        (torch.tensor([0, 3, 0]), "index 3, but there are 3 actions"),
        (torch.tensor([0, -1, 0]), "index -1"),
    ],
)
def test_invalid_action_indices_are_rejected(indices, message):
    class UserChooser(ts.Chooser):
        def choose(self, state, settings, decision):
            return indices

    with pytest.raises((TypeError, ValueError), match=f"UserChooser.choose.*{message}"):
        ts.minimize(sphere, BOUNDS, runs=3, topology=UserChooser())


@pytest.mark.parametrize(
    ("corrupt_state", "message"),
    [
        (lambda state: setattr(state, "topology", state.topology + 1), "replaced or resized state.topology"),
        (lambda state: state.topology.resize_(2), "resized state.topology"),
        (lambda state: setattr(state, "topologies", 1), "set state.topologies"),
        (lambda state: state.topology.fill_(2), "out of range in state.topology"),
        (lambda state: state.coefficients.fill_(math.nan), "not finite"),
        (lambda state: state.coefficients[:, 3].fill_(0.5), "extended = True"),
    ],
)
def test_invalid_state_change_is_rejected_and_rolled_back(corrupt_state, message, tmp_path):
    class UserController(ts.Controller):
        has_failed = False

        def interval(self, settings):
            return 2

        def steer(self, state, settings, iteration):
            if iteration == 3 and not self.has_failed:
                self.has_failed = True
                corrupt_state(state)
            state.memory.add_(1)

    controller = UserController([TOPOLOGIES["local"], TOPOLOGIES["global"]])
    options = {"runs": 3, "iterations": 8, "topology": controller}
    with pytest.raises(ValueError, match=f"UserController.steer.*{message}") as error_info:
        ts.minimize(sphere, BOUNDS, **options)

    interrupted = error_info.value.swarm
    interrupted.save(tmp_path / "swarm.pt")
    loaded = ts.Swarm.load(tmp_path / "swarm.pt", topology=controller)
    expected = ts.minimize(sphere, BOUNDS, **options).x
    assert interrupted.run(sphere).x.equal(expected)
    assert loaded.run(sphere).x.equal(expected)


def test_negative_interval_is_rejected():
    class UserController(ts.Controller):
        def interval(self, settings):
            return -1

    with pytest.raises(ValueError, match="interval=-1"):
        ts.Swarm(BOUNDS, topology=UserController([TOPOLOGIES["local"]]))


@pytest.mark.parametrize("convert", [torch.Tensor.clone, torch.Tensor.numpy, torch.Tensor.tolist])
def test_adjacency_matrix_survives_saving_and_pickling(convert, tmp_path):
    generator = torch.Generator().manual_seed(0)
    matrices = []

    def draw_adjacency_matrix(particle_count):
        """Each call gives a denser graph, so the test fails if a swarm uses any call but the first."""
        density = 0.1 * (1 + len(matrices))
        matrices.append(torch.rand(particle_count, particle_count, generator=generator) < density)
        return convert(matrices[-1])

    options = {"iterations": 6, "record_leaders": True}
    controller = ts.Controller([ts.Topology("random", draw_adjacency_matrix), TOPOLOGIES["dynamic"]])
    swarm = ts.Swarm(BOUNDS, topology=controller, **options)
    swarm.run(sphere, 3)
    swarm.save(tmp_path / "swarm.pt")
    loaded = pickle.loads(pickle.dumps(ts.Swarm.load(tmp_path / "swarm.pt")))

    expected = ts.minimize(sphere, BOUNDS, topology=matrices[0], **options)
    assert loaded.run(sphere).history.leaders.equal(expected.history.leaders)


@pytest.mark.parametrize(
    ("build_neighbors", "message"),
    [
        (lambda count: torch.eye(count).long(), "pass it as booleans"),
        (lambda count: torch.ones(count, 2).bool(), "2 booleans, not 40"),
        (lambda count: torch.eye(count), "float32"),
        (None, "needs a function"),
    ],
)
def test_invalid_neighbor_table_is_rejected(build_neighbors, message):
    with pytest.raises(ValueError, match=message):
        ts.Swarm(BOUNDS, topology=ts.Topology("custom", build_neighbors))
