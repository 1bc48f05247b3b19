"""The training of one controller, as a resumable task that reports each PPO update."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from torchswarm.studies.records import Training
from torchswarm.studies.store.output_directory import OutputDirectory
from torchswarm.training.trainer import Trainer

type UpdateCallback = Callable[[str, Mapping[str, float]], None]


class AgentTraining:
    """A `ResumableTask` whose step is one PPO update.

    Args:
        agent_name: The label in results and in W&B.
        relative_path: Where the trained controller is saved in the run's directory.
        sample_objective: Returns the point and value that checkpoints store, to detect a changed objective.

    Attributes:
        on_update: Is called with `agent_name` and the diagnostics of each update.
    """

    can_snapshot_after_error = False  # an update changes the weights in several steps

    def __init__(
        self,
        agent_name: str,
        trainer: Trainer,
        relative_path: str,
        sample_objective: Callable[[], dict[str, Tensor] | None] = lambda: None,
    ) -> None:
        self.agent_name = agent_name
        self.trainer = trainer
        self.name = f"training {agent_name}"
        self.device = trainer.device
        self.on_update: UpdateCallback = lambda agent_name, diagnostics: None
        self._relative_path = relative_path
        self._sample_objective = sample_objective

    @property
    def done(self) -> bool:
        return self.trainer.done

    @property
    def progress(self) -> float:
        return min(1.0, len(self.trainer.log) / self.trainer.ppo.settings.updates)

    def step(self) -> None:
        start_time = time.perf_counter()
        start_count = self.trainer.step_count
        diagnostics = self.trainer.run_update()
        steps_per_second = (self.trainer.step_count - start_count) / (time.perf_counter() - start_time)
        self.on_update(self.agent_name, diagnostics | {"steps_per_second": steps_per_second})

    def snapshot(self) -> dict[str, Any]:
        return self.trainer.state_dict() | {"best": self._sample_objective()}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.trainer.load_state_dict(snapshot)
        for diagnostics in self.trainer.log:  # the tracker skips the updates that its W&B run already has
            self.on_update(self.agent_name, diagnostics)

    def save_controller(self, output_directory: OutputDirectory) -> None:
        with output_directory.stage_files() as staging_directory:
            self.trainer.build_controller().save(staging_directory / self._relative_path)

    def build_record(self) -> Training:
        return Training(self.agent_name, self.trainer.log, self._relative_path)
