"""Loads the files that each release wrote. The files are never regenerated: a new version adds a file."""

import shutil
import subprocess
import sys

import pytest
import torch

import torchswarm as ts
from tests.stored_files import EXPECTED_BEST_VALUES, FORMATS_DIRECTORY, RUN_ARGUMENTS, load_best_values
from torchswarm import storage
from torchswarm.studies.records import FORMAT_VERSION, Results

FINAL_SPHERE_COST = 0.11134573170555699  # of the search in swarm_v1.pt, swarm_v2.pt and controller_v*.pt


def load_swarm(name):
    return ts.Swarm.load(FORMATS_DIRECTORY / f"{name}.pt")


def test_every_current_version_has_a_file():
    current_versions = storage.FORMAT_VERSIONS | {"run": FORMAT_VERSION}
    for format_name, version in current_versions.items():
        assert list(FORMATS_DIRECTORY.glob(f"{format_name}_v{version}*")), format_name


@pytest.mark.parametrize("version", [1, 2])
def test_early_swarm_continues(version):
    swarm = load_swarm(f"swarm_v{version}")
    assert swarm.result.fun == 0.5654187727156172
    assert swarm.result.history.best.shape == (6,)
    assert swarm.run(ts.functions.sphere).fun == pytest.approx(FINAL_SPHERE_COST)


@pytest.mark.parametrize("name", ["dynamic_asked", "graph_stopped", "random_unstarted"])
def test_version_1_swarm_continues_as_in_its_release(name):
    expected = torch.load(FORMATS_DIRECTORY / "swarm_v1_results.pt")[name]
    result = load_swarm(f"swarm_v1_{name}").run(ts.functions.rosenbrock)
    actual = [result.x, result.fun, result.evaluations, result.history.best, result.history.leaders]
    torch.testing.assert_close(actual, expected)


def test_version_2_swarm_continues_with_the_state_of_every_move():
    swarm = load_swarm("swarm_v2_default")
    assert swarm.nit == 40
    assert swarm.result.fun.tolist() == [0.9697878964597076, 1.1313857994559124]
    result = swarm.run(ts.functions.rosenbrock, constraints=lambda x: x[:, 0] - 0.5)
    assert result.fun.tolist() == pytest.approx([0.8087339756542353, 0.8074241115561637])


def test_version_3_swarm_continues_with_its_variables_data_and_equality():
    def compute_cost(point, centers):
        return (point["a"] - centers[:, None]) ** 2 + point["rate"].log() ** 2

    swarm = load_swarm("swarm_v3")
    assert [sorted(point) for point in swarm.result.x] == [["a", "b", "kind", "rate"]] * 2
    result = swarm.run(compute_cost)
    assert [point["a"] for point in result.x] == pytest.approx([2, 3], abs=0.1)
    assert [point["a"] + point["b"] for point in result.x] == pytest.approx([1, 1], abs=0.1)


@pytest.mark.parametrize("name", RUN_ARGUMENTS)
def test_version_4_swarm_continues_as_in_its_release(name):
    expected = torch.load(FORMATS_DIRECTORY / "swarm_v4_results.pt")[name]
    swarm = load_swarm(f"swarm_v4_{name}")
    assert torch.as_tensor(swarm.result.fun, dtype=torch.float64).equal(expected["saved_fun"])

    swarm.run(iterations=2, **RUN_ARGUMENTS[name])
    next_points = swarm.space.to_points(swarm.engine.propose_positions())
    torch.testing.assert_close(next_points, expected["next_points"], rtol=1e-6, atol=1e-6)

    result = swarm.run(**RUN_ARGUMENTS[name])
    assert result.nfev == expected["nfev"]
    assert torch.as_tensor(result.fun).tolist() == pytest.approx(expected["final_fun"].tolist(), abs=1e-3)


def test_version_5_swarm_continues_with_the_default_controller():
    swarm = load_swarm("swarm_v5_default")
    assert swarm.nit == 20
    assert swarm.result.fun.tolist() == [9.26772874555399, 2.200727430867525]
    saved_curves = swarm.result.history.best.clone()

    result = swarm.run(ts.functions.rastrigin)
    assert result.nfev == 320
    assert result.fun.tolist() == pytest.approx([3.980373258142843, 0.00044551761395464936], abs=1e-6)
    assert result.history.best.shape == (2, 40)
    assert result.history.best[:, :20].equal(saved_curves)


def test_search_without_a_budget_continues_to_convergence():
    swarm = load_swarm("swarm_v5_open")
    assert swarm.result.fun.tolist() == [5.120515330800268, 0.007505631284375944]

    result = swarm.run(ts.functions.rastrigin)
    assert result.converged.all()
    assert result.fun.max() < 1e-8


def test_search_for_a_front_continues():
    swarm = load_swarm("swarm_v5_front")
    assert swarm.result.fun[0].tolist() == [0.48960737135708143, 3.117315567997096]

    result = swarm.run(lambda x: torch.stack([x.square().sum(1), (x - 1).square().sum(1)], 1))
    assert result.nfev == 1000
    assert result.fun.sqrt().sum(1).tolist() == pytest.approx([3**0.5] * 10, abs=0.1)


def test_search_with_gradients_continues():
    swarm = load_swarm("swarm_v5_jac")
    assert (swarm.result.fun, swarm.result.njev) == (2.7879544878025255, 18)

    assert swarm.run(ts.functions.rosenbrock, jac="autograd").fun < 1e-12


@pytest.mark.parametrize("version", [1, 2, 3])
def test_controller_reproduces_its_search(version):
    path = FORMATS_DIRECTORY / f"controller_v{version}.pt"
    result = ts.minimize(
        ts.functions.sphere, [(-5, 5)] * 3, topology=path, particles=5, iterations=12, integers=[0]
    )
    assert result.fun == pytest.approx(FINAL_SPHERE_COST)


@pytest.mark.parametrize(("version", "saved_step_counts"), [(3, [3569, 2347]), (4, [3803, 3774])])
def test_policy_search_continues(version, saved_step_counts):
    swarm = load_swarm(f"swarm_v{version}_policy")
    assert swarm.result.steps.tolist() == saved_step_counts
    assert swarm.run(ts.PolicyTask("CartPole-v1", (), steps=60)).fun.min() > 55


def test_version_5_policy_search_continues_with_its_history():
    swarm = load_swarm("swarm_v5_policy")
    assert swarm.nit == 8
    assert swarm.result.steps.tolist() == [3601, 4052]
    assert swarm.result.fun.tolist() == [60, 28]
    saved_curves = swarm.result.history.best.clone()

    result = swarm.run(ts.PolicyTask("CartPole-v1", (), steps=60))
    assert result.fun.tolist() == [60, 60]
    assert result.steps.tolist() == [19381, 19625]
    assert result.history.best.shape == (2, 30)
    assert result.history.best[:, :8].equal(saved_curves)


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_policy_computes_its_action(version):
    policy = ts.load_policy(FORMATS_DIRECTORY / f"policy_v{version}.pt")
    assert policy(torch.tensor([1.0, 0, 4])).item() == pytest.approx(0.9549, abs=1e-4)


@pytest.mark.parametrize("version", [1, 3, 4])
def test_results_are_loaded(version):
    run_directory = FORMATS_DIRECTORY / f"run_v{version}"
    assert load_best_values(run_directory) == pytest.approx(EXPECTED_BEST_VALUES)
    header, _ = Results.load(run_directory).build_trial_table()
    assert ("status" in header) == (version >= 4)


def test_version_1_checkpoint_resumes_with_its_own_controllers(tmp_path):
    run_directory = shutil.copytree(FORMATS_DIRECTORY / "checkpoint_v1_learned", tmp_path / "run")
    command = [sys.executable, "-m", "torchswarm.train", f"resume={run_directory}"]
    subprocess.run(command, check=True, cwd=tmp_path)
    sphere_values = [3.011849e-3, 1.179351e-4, 1.306257e-2, 1.042923e-3]
    rastrigin_values = [5.005488, 2.991064e-3, 1.332343, 6.837504]
    assert load_best_values(run_directory) == pytest.approx(sphere_values + rastrigin_values)
