"""Prevents a run from mixing results from two versions of the user's code, data or environment variables.

A run stores checksums of `task.data`, controller files, the modules behind `_target_`s and `module:Env` ids,
and the user's modules that those import. An installed package is checked as a whole, and environment
variables by a salted scrypt hash.

To detect changes in files that the user's code opens, resuming re-evaluates the best points of up to three
trials per task and method, and one point per agent. A sweep's queued jobs check the code too. Runs from 0.1.0
are tracked from their first resume, and keep that release's controllers.
"""

from torchswarm.studies.config.schema import Config
from torchswarm.studies.errors import RunError
from torchswarm.studies.jobs.checkpoint_manager import CheckpointManager
from torchswarm.studies.jobs.environment_variables import find_changed_variables
from torchswarm.studies.store.run_directory import RunDirectory
from torchswarm.studies.store.source_checksums import SourceTracker
from torchswarm.studies.store.sweep_directory import SweepDirectory
from torchswarm.studies.trials.experiment import Experiment


class ChangeDetector:
    """Each check raises `RunError` for a change, unless the config has `accept_changes=true`.

    Attributes:
        accepted_changes: The names of the changed sources that this command or an earlier one accepted.
    """

    def __init__(self, config: Config, sources: SourceTracker) -> None:
        self.accepted_changes: list[str] = []
        self._config = config
        self._sources = sources

    def check_sources(self, continued_run: RunDirectory | None, sweep: SweepDirectory | None) -> None:
        """Compare the sources with those that `continued_run` and `sweep` stored. Either may be None."""
        stored_checksums = {}
        run_changes = []
        if continued_run is not None:
            stored_checksums = continued_run.load_source_checksums()
            self.accepted_changes = continued_run.load_accepted_changes()
            run_changes += self._sources.find_changed_paths(stored_checksums)
            environment_hashes = continued_run.load_environment_hashes()
            run_changes += find_changed_variables(self._config.secrets, environment_hashes)
        changes = set(run_changes)
        if sweep is not None:
            sweep_changes = self._sources.find_changed_paths(sweep.load_source_checksums())
            changes |= set(sweep_changes).difference(self.accepted_changes)
        if changes:
            scope = "run" if run_changes else "sweep"
            self._require_acceptance(f"{', '.join(sorted(changes))} changed since the {scope} began")
        self._sources.add_stored_sources(stored_checksums)
        self.accepted_changes = sorted(changes.union(self.accepted_changes))

    def check_objectives(self, experiment: Experiment, checkpoints: CheckpointManager) -> None:
        """Evaluate points from the checkpoints again, which detects changes that no checksum covers."""
        try:
            evidence_by_objective = experiment.find_changed_objectives(checkpoints, self.accepted_changes)
        except RunError:
            raise
        except Exception as error:  # from the user's objective
            raise RunError(f"evaluating a stored point raised {type(error).__name__}: {error}") from error
        for name, evidence in evidence_by_objective.items():
            self._require_acceptance(f"{name} changed since the run began ({evidence})")
        self.accepted_changes = sorted([*self.accepted_changes, *evidence_by_objective])

    def _require_acceptance(self, description: str) -> None:
        if not self._config.accept_changes:
            raise RunError(
                f"{description}, so old and new results would be mixed. "
                "Undo the change, start a new run, or add accept_changes=true."
            )
