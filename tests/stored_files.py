"""The location of the files that earlier releases wrote, and the problems that those files were run on."""

from pathlib import Path

import torch
from scipy.optimize import LinearConstraint

import torchswarm as ts
from torchswarm.studies.records import Results

FORMATS_DIRECTORY = Path(__file__).with_name("formats")
POLICY_CONTROLLER_PATH = FORMATS_DIRECTORY / "controller_policy_search.pt"  # the one that 0.2.0 shipped

# The final best value of each trial in the experiment of the run_v* and checkpoint_v* directories.
EXPECTED_BEST_VALUES = [47.8913320865819, 23.335897669668594, 540.6594214051818, 23.335897669668594]


def load_best_values(run_directory):
    return [best for trials in Results.load(run_directory).trials for best in trials.best]


def compute_tuning_loss(point):
    return (point["rate"].log10() + 3) ** 2 + (point["depth"] - 5) ** 2 + point["width"] / 64


def compute_rough_cost(x):
    """The high-frequency term replaces noise, so that the run is reproducible."""
    return ((x - 20) ** 2).sum(-1) + (1e3 * x.sum(-1)).sin()


# The arguments of `Swarm.run` for each version 4 swarm.
RUN_ARGUMENTS = {
    "default": {"f": ts.functions.rastrigin},
    "equalities": {
        "f": lambda x: (x * torch.arange(1, 5)).sum(-1),
        "constraints": lambda x: -1 - x[:, 3],
        "equalities": [lambda x: (x**2).sum(-1) - 4, LinearConstraint([1, -1, 0, 0], 0.5, 0.5)],
    },
    "surrogate": {"f": compute_tuning_loss},
    "visited": {"f": lambda x: ((x - 7) ** 2).sum(-1) + 3 * (x.prod(-1) % 5)},
    "noisy_open": {"f": compute_rough_cost},
    "dynamic": {"f": ts.functions.rosenbrock},
}
