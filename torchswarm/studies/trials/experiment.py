"""An experiment: its controllers are trained, and then every method runs on every task."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any

import torch

from torchswarm import memory
from torchswarm.compiler.runtime.dispatch import CPU
from torchswarm.problem import ray_actors
from torchswarm.problem.execution import Execution
from torchswarm.problem.failures import FailureLog
from torchswarm.problem.supervision import supervise_problem
from torchswarm.studies.config.method import Method
from torchswarm.studies.config.method_builder import adapt_method_to_task, build_method
from torchswarm.studies.config.method_config import AGENT_METHOD, get_method_names
from torchswarm.studies.config.schema import Config, MethodConfig, TaskConfig
from torchswarm.studies.config.task import Task
from torchswarm.studies.config.task_builder import build_tasks
from torchswarm.studies.config.task_config import get_task_names
from torchswarm.studies.config.validation import get_definition, validate_config, wrap_config_errors
from torchswarm.studies.errors import RunError
from torchswarm.studies.jobs.checkpoint_manager import CheckpointManager, ResumableTask
from torchswarm.studies.jobs.tracking import Tracker
from torchswarm.studies.records import Results, Trials
from torchswarm.studies.report import bbob
from torchswarm.studies.report.content import make_slugs
from torchswarm.studies.report.fronts import score_fronts
from torchswarm.studies.report.metrics import TrialsLabel, build_metric_keys
from torchswarm.studies.store import layout
from torchswarm.studies.store.output_directory import OutputDirectory
from torchswarm.studies.store.source_checksums import SourceTracker
from torchswarm.studies.trials import devices, memory_estimates, release_0_1
from torchswarm.studies.trials.agent_training import AgentTraining
from torchswarm.studies.trials.best_policies import save_best_policies
from torchswarm.studies.trials.method_description import describe_method
from torchswarm.studies.trials.monitor import TrialMonitor
from torchswarm.studies.trials.objective_changes import find_objective_change, sample_objective
from torchswarm.studies.trials.trainers import build_agent_trainer, build_general_trainer
from torchswarm.studies.trials.trial_runner import FINISHED_VALUES_KEY, TrialRunner
from torchswarm.swarm.settings import Settings

log = logging.getLogger(__name__)


class Experiment:
    """The constructor validates the whole config and plans the work, and `run` does the work.

    Args:
        is_from_release_0_1: Whether this continues a run of release 0.1.0, which needs its controllers.

    Raises:
        RunError: If the config is invalid, or a part of the experiment does not fit in memory.
    """

    def __init__(self, config: Config, is_from_release_0_1: bool = False) -> None:
        self._config = config
        self._trainings: list[AgentTraining] = []
        self._runners: list[TrialRunner] = []
        # In a scenario, one agent is trained for each pair of a training function and a dimension.
        self._training_by_function_and_dim: dict[tuple[str, int], AgentTraining] = {}
        self._training_by_runner: dict[TrialRunner, AgentTraining] = {}
        # The task that each agent trains on, and the settings of its swarms.
        self._training_searches: dict[ResumableTask, tuple[Task, Settings]] = {}
        _validate_definitions(config)
        if config.study == "controller":
            self._add_general_training()
        else:
            self._add_runners(is_from_release_0_1)
            self._require_memory()

    @property
    def resumable_tasks(self) -> list[ResumableTask]:
        """In the order in which they run, which also numbers their checkpoint files."""
        return [*self._trainings, *self._runners]

    def run(
        self, output_directory: OutputDirectory, checkpoints: CheckpointManager, tracker: Tracker
    ) -> Results:
        """Runs all resumable tasks, and saves the trained controllers and the best policies."""
        results = Results(self._config.study)
        for training in self._trainings:
            training.on_update = tracker.log_update
            checkpoints.run_task(training, len(self.resumable_tasks))
            training.save_controller(output_directory)
            results.trainings.append(training.build_record())

        labels = [
            TrialsLabel(runner.task.name, runner.method.name, runner.task.hidden_label)
            for runner in self._runners
        ]
        metric_keys = build_metric_keys(labels)
        with ray_actors.start_cluster(self._config.actors):
            for runner, metric_key in zip(self._runners, metric_keys, strict=True):
                monitor = TrialMonitor(tracker, metric_key, runner)
                results.trials.append(self._run_trials(runner, checkpoints, monitor))

        score_fronts(results.trials)
        for trials, metric_key in zip(results.trials, metric_keys, strict=True):
            if trials.fronts is not None:
                tracker.log_curve(metric_key, trials.unit, trials.curve_evaluations, trials.curve, True)

        with output_directory.stage_files() as staging_directory:
            results.policies = save_best_policies(self._runners, results.trials, staging_directory)
        results.notes = bbob.build_note_tables(results.trials)
        return results

    def describe_methods(self) -> dict[str, dict[str, Any]]:
        """By name, the result of `describe_method` for each method on its first task."""
        descriptions = {}
        for runner in self._runners:
            method = runner.method
            if method.name not in descriptions:
                uses_agent = runner in self._training_by_runner
                descriptions[method.name] = describe_method(method, self._config.secrets, uses_agent)
        return descriptions

    def add_sources(self, sources: SourceTracker) -> None:
        """Tracks the code, the data and the controller files that the results depend on.

        The names given here are stored in the run's directory, so they must not change.
        """
        for task, _ in self._get_searches().values():
            sources.add_from_config(asdict(task.config))
            if task.problem.data is not None:
                tensors = task.problem.data.to(torch.float64, CPU).tensors
                sources.add_data(f"the data of {task.name}", tensors, task.config.data)
        sources.add_from_config(asdict(self._config.ppo))
        sources.add_from_config(asdict(self._config.controller))
        for runner in self._runners:
            sources.add_from_config(asdict(runner.method.config))
            path = getattr(runner.method.plan.controller, "bundled_path", None)
            if path is not None:
                sources.add_file("the shipped controller", path)
        sources.add_new_imports()

    def find_changed_objectives(
        self, checkpoints: CheckpointManager, accepted_changes: list[str]
    ) -> dict[str, str]:
        """The evidence for each changed objective, under the name "the objective of TASK".

        The objectives whose names are in `accepted_changes` are not checked.
        """
        changes: dict[str, str] = {}
        for resumable, (task, settings) in self._get_searches().items():
            name = f"the objective of {task.name}"
            if name in accepted_changes or name in changes:
                continue
            snapshot = checkpoints.get_snapshot(self.resumable_tasks.index(resumable), resumable)
            if not snapshot:
                continue
            evidence = find_objective_change(task, settings, resumable.device, snapshot)
            if evidence is not None:
                changes[name] = evidence
        return changes

    def _get_searches(self) -> dict[ResumableTask, tuple[Task, Settings]]:
        """The task and the swarm's settings of each resumable task that has one of the config's tasks."""
        searches = dict(self._training_searches)
        for runner in self._runners:
            searches[runner] = (runner.task, runner.method.settings)
        return searches

    def _run_trials(
        self, runner: TrialRunner, checkpoints: CheckpointManager, monitor: TrialMonitor
    ) -> Trials:
        training = self._training_by_runner.get(runner)
        if training is not None:
            runner.method = runner.method.with_options(topology=training.trainer.build_controller())
        snapshot = checkpoints.get_snapshot(self.resumable_tasks.index(runner), runner) or {}
        has_finished_values = bool(snapshot.get(FINISHED_VALUES_KEY))
        with _supervise_functions(runner, self._config.build_execution(), has_finished_values):
            checkpoints.run_task(runner, len(self.resumable_tasks), monitor.report_progress)
        record = runner.build_record()
        if runner.task.policy is not None:
            runner.task.policy.close()
        return record

    def _add_general_training(self) -> None:
        with wrap_config_errors("controller"):
            build_trainer = partial(build_general_trainer, self._config)
            trainer = devices.build_trainer_on_selected_device(self._config.device, build_trainer)
        self._trainings.append(AgentTraining("general", trainer, layout.GENERAL_CONTROLLER_FILE))

    def _add_runners(self, is_from_release_0_1: bool) -> None:
        config = self._config
        methods = [build_method(name, config) for name in get_method_names(config)]
        if is_from_release_0_1:
            methods = [release_0_1.use_controller_of_0_1(method) for method in methods]
        for entry_name in get_task_names(config):
            used_names = {runner.task.name for runner in self._runners}
            for task in build_tasks(entry_name, config):
                self._validate_task_for_study(entry_name, task)
                if task.name in used_names:  # two entries of `tasks` may include the same suite function
                    task = replace(task, name=f"{task.name} ({entry_name})")
                for method in methods:
                    self._add_runner(entry_name, task, method)

    def _validate_task_for_study(self, entry_name: str, task: Task) -> None:
        config = self._config
        if config.study != "compare" and task.problem.objective_count > 1:
            raise RunError(f"study={config.study} needs one objective, and {entry_name} has several")
        if config.study == "league" and task.budget is None:
            raise RunError(
                f"study=league needs functions with task.evaluations_per_dim, and {entry_name} has none"
            )
        if config.study == "pendulum" and (task.policy is None or len(get_task_names(config)) > 1):
            raise RunError("study=pendulum compares methods on one policy task: use study=compare")

    def _add_runner(self, entry_name: str, task: Task, method: Method) -> None:
        """`entry_name` is the entry of `tasks` that `task` was built from."""
        error_context = f"{method.config_key} on {task.name}"
        with wrap_config_errors(error_context):
            method = adapt_method_to_task(method, task, self._config)
        training = None
        if self._config.study == "scenario" and method.name == AGENT_METHOD:
            training = self._get_or_add_training(entry_name, task.dim, method)
        with wrap_config_errors(error_context):
            device = devices.select_trial_device(task, method, self._config)
            runner = TrialRunner(task, method, self._config, device)
            runner.validate()
        self._runners.append(runner)
        if training is not None:
            self._training_by_runner[runner] = training

    def _get_or_add_training(self, entry_name: str, dim: int, method: Method) -> AgentTraining:
        """The training of the agent that controls `method` on the task `entry_name` in `dim` dimensions."""
        function_name = _find_training_function(entry_name, self._config)
        if (function_name, dim) not in self._training_by_function_and_dim:
            self._add_agent_training(function_name, dim, method)
        return self._training_by_function_and_dim[function_name, dim]

    def _add_agent_training(self, function_name: str, dim: int, method: Method) -> None:
        config = self._config
        task = _build_training_task(function_name, dim, config)
        if method.settings.iterations < 2:
            raise RunError("swarm.iterations=1 must be at least 2, as an agent acts between iterations")
        with wrap_config_errors("ppo"):
            build_trainer = partial(build_agent_trainer, config, task, method)
            trainer = devices.build_trainer_on_selected_device(config.device, build_trainer)

        is_name_used = any(name == function_name for name, _ in self._training_by_function_and_dim)
        agent_name = function_name
        if is_name_used or isinstance(config.task.dim, list):
            agent_name = f"{function_name}_d{dim}"
        earlier_names = [training.agent_name for training in self._trainings]
        file_stem = make_slugs([*earlier_names, agent_name])[-1]

        settings = replace(method.settings, noisy=bool(task.config.noisy or method.config.noisy))
        training = AgentTraining(
            agent_name,
            trainer,
            f"{layout.CONTROLLERS_DIRECTORY}/{file_stem}.pt",
            cache(partial(sample_objective, task, settings, trainer.device)),
        )
        self._trainings.append(training)
        self._training_by_function_and_dim[function_name, dim] = training
        self._training_searches[training] = (task, settings)

    def _require_memory(self) -> None:
        config = self._config
        result_bytes = sum(
            memory_estimates.estimate_result_bytes(runner.task, runner.method, runner.trial_count)
            for runner in self._runners
        )
        with wrap_config_errors(""):
            memory.require_memory(result_bytes, CPU, f"keeping the results of trials={config.trials}")
            memory_estimates.require_actor_memory(config.actors)


def _validate_definitions(config: Config) -> None:
    """Validates every entry under `define`, including those that this experiment does not run."""
    sections = [
        ("define.tasks", config.define.tasks, TaskConfig),
        ("define.methods", config.define.methods, MethodConfig),
    ]
    for key, definitions, schema in sections:
        for name in definitions:
            validate_config(schema, get_definition(definitions, name, key), f"{key}.{name}")


def _find_training_function(entry_name: str, config: Config) -> str:
    """The first key of `agents` that lists the task `entry_name`."""
    for function_name, task_names in config.agents.items():
        if entry_name in task_names:
            return function_name
    raise RunError(
        f"agents lists {entry_name} under no training function, so {AGENT_METHOD} can't run on that task"
    )


def _build_training_task(function_name: str, dim: int, config: Config) -> Task:
    """The task `function_name` without a budget of its own, and with `dim` if `task.dim` is set."""
    shared_config = replace(config.task, evaluations_per_dim=None)
    if shared_config.dim:
        shared_config = replace(shared_config, dim=dim)
    tasks = build_tasks(function_name, replace(config, task=shared_config))
    if len(tasks) > 1:
        raise RunError(f"agents.{function_name} must name one task of one size, but names {len(tasks)}")
    return tasks[0]


@contextlib.contextmanager
def _supervise_functions(runner: TrialRunner, execution: Execution, is_resumed: bool) -> Iterator[None]:
    """Makes `runner` call its task's functions as `execution` says, and logs how many calls failed."""
    problem = runner.method.problem
    if problem.policy_task is not None:  # a policy task runs its own environments in parallel
        execution = Execution(actors=execution.actors)
    failure_log = FailureLog()
    with supervise_problem(problem, execution, failure_log, is_resumed) as supervised_problem:
        runner.method = replace(runner.method, problem=supervised_problem)
        yield
    if failure_log.counts:
        log.warning("%s on %s: %s", runner.method.name, runner.task.name, failure_log.describe_failures())
