"""The restarts and the bound handling of EvoTorch's searchers in experiments."""

import pytest
import torch

import torchswarm as ts
from tests.studies.helpers import SPHERE, read_rows
from torchswarm.studies.records import Results
from torchswarm.studies.trials.evotorch_trial import CMAES, EvoTorchTrial, map_into_unit_box


def test_cmaes_solves_a_rotated_ellipsoid_and_restarts_with_twice_the_population(train, monkeypatch, capsys):
    population_sizes = []
    create_searcher = EvoTorchTrial._create_searcher

    def record_population_size(trial, population_size, center):
        population_sizes.append(population_size)
        return create_searcher(trial, population_size, center)

    monkeypatch.setattr(EvoTorchTrial, "_create_searcher", record_population_size)
    run_directory = train(
        "tasks=ellipsoid task.dim=3 task.shift=1 task.rotate=2 methods=cmaes swarm.max_evaluations=5000"
    )
    (trials,) = Results.load(run_directory).trials
    assert trials.x[0] == pytest.approx(ts.functions.ellipsoid.shifted(3, 1).optimum.numpy(), abs=1e-6)
    # The first searcher is that of `TrialRunner.validate`. None is the default, which is 7 in 3 dimensions.
    assert population_sizes[1:3] == [None, 14]
    assert "evotorch" not in "".join(capsys.readouterr())


def test_cmaes_restarts_if_its_covariance_is_not_positive_definite(train, monkeypatch):
    monkeypatch.setattr(CMAES, "decompose_C", lambda searcher: torch.linalg.cholesky(-searcher.C))
    assert read_rows(train(SPHERE, "methods=cmaes"))[0]["evaluations"] == "175"


def test_map_into_unit_box_keeps_the_interior_and_reflects_the_exterior():
    coordinates = torch.tensor([-0.05, 0.05, 0.3, 1.05, 1.8, -0.4, 2.5], dtype=torch.float64)
    assert map_into_unit_box(coordinates).tolist() == pytest.approx([0, 0.05, 0.3, 1, 0.3, 0.3, 0.3])
