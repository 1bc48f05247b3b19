"""The benchmark suites. Each suite is a function from a device name to a list of unmeasured tables."""

from collections.abc import Callable

from experiments.benchmark.suites import fusion, optimizer, pso, rollouts, startup, untuned
from experiments.benchmark.tables import Table

# The keys are the names on the command line.
SUITES: dict[str, Callable[[str], list[Table]]] = {
    "rollouts": rollouts.build_rollout_tables,
    "environments": rollouts.build_environment_tables,
    "pso": pso.build_pso_tables,
    "interfaces": pso.build_interface_tables,
    "optimiser": optimizer.build_optimizer_tables,
    "small": optimizer.build_small_run_tables,
    "features": optimizer.build_feature_tables,
    "fusing": fusion.build_fusion_tables,
    "untuned": untuned.build_untuned_tables,
    "scaling": pso.build_scaling_tables,
    "startup": startup.build_startup_tables,
}
DEFAULT_CUDA_SUITES = ("rollouts", "pso", "optimiser")
