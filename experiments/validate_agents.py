"""Compares the topology paper's agents with random switching on their training functions, over many seeds.

Each row equals the result of `python -m torchswarm.train +experiment=SCENARIO seed=SEED trials=TRIALS`.
The exit status is 1 if any agent's median is not below that of random switching.
"""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
from hydra import compose, initialize_config_dir

from torchswarm.analysis.statistics import run_signed_rank_test
from torchswarm.studies.config import files
from torchswarm.studies.config.loading import load_composed_config
from torchswarm.studies.jobs.checkpoint_manager import CheckpointManager
from torchswarm.studies.jobs.tracking import Tracker
from torchswarm.studies.store.output_directory import OutputDirectory
from torchswarm.studies.trials.experiment import Experiment

SCENARIOS = ("scenario1", "scenario2")
TRAINING_FUNCTIONS = ("rastrigin", "schwefel_2_22")


def run_experiment(overrides: list[str]) -> dict[str, np.ndarray]:
    """The final values of each method's trials, for `overrides` that select one task."""
    files.configure_hydra()
    with initialize_config_dir(str(files.BUILT_IN_DIRECTORY), version_base=files.HYDRA_VERSION):
        config = load_composed_config(compose("config", overrides))
    with tempfile.TemporaryDirectory() as output_directory:
        path = Path(output_directory)
        checkpoints = CheckpointManager(path, config, before_save=lambda: None)
        with Tracker(path, mode="disabled") as tracker, checkpoints.signals:
            results = Experiment(config).run(OutputDirectory(path), checkpoints, tracker)
    return {trials.method: trials.best for trials in results.trials}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(7001, 7013))
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("overrides", nargs="*", help="Hydra overrides, such as ppo.updates=40")
    arguments = parser.parse_args()

    print("scenario,function,seed,ppo_median,random_median,ratio,p_value")
    failure_count = 0
    for seed, scenario, function in itertools.product(arguments.seeds, SCENARIOS, TRAINING_FUNCTIONS):
        overrides = [
            f"+experiment={scenario}",
            f"seed={seed}",
            f"trials={arguments.trials}",
            f"tasks=[{function}]",
            "methods=[random,ppo]",
            "swarm.record_leaders=false",
        ]
        final_values = run_experiment(overrides + arguments.overrides)
        ppo_median = np.median(final_values["ppo"])
        random_median = np.median(final_values["random"])
        p_value = run_signed_rank_test(final_values["ppo"], final_values["random"]).p_value
        failure_count += ppo_median >= random_median
        figures = f"{ppo_median:.4g},{random_median:.4g},{ppo_median / random_median:.3f},{p_value:.1e}"
        print(f"{scenario},{function},{seed},{figures}", flush=True)
    if failure_count:
        sys.exit(f"{failure_count} agents have a median that is not below that of random switching")


if __name__ == "__main__":
    main()
