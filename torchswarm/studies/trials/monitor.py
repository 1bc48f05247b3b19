"""Logs the curve and the throughput of a `TrialRunner` to W&B while it runs."""

import time

import torch

from torchswarm.analysis import statistics
from torchswarm.studies.jobs.tracking import Tracker
from torchswarm.studies.trials.trial_batch import TrialProgress
from torchswarm.studies.trials.trial_runner import TrialRunner

MIN_INTERVAL_SECONDS = 0.25  # between two reports, as a step can take as little as 50 µs. Empirical.


class TrialMonitor:
    """Reports one runner's progress under `metric_key`, which is its "TASK/METHOD" in W&B."""

    def __init__(self, tracker: Tracker, metric_key: str, runner: TrialRunner) -> None:
        self._tracker = tracker
        self._metric_key = metric_key
        self._runner = runner
        self._previous_progress: TrialProgress | None = None
        self._previous_time = 0.0
        self._next_report_time = 0.0

    def report_progress(self) -> None:
        """Must be called before the runner's first step, and after every step."""
        runner = self._runner
        now = time.perf_counter()
        is_due = runner.done or now >= self._next_report_time
        if not self._tracker.is_active or not is_due:
            return
        progress = runner.get_progress()
        maximize = runner.task.problem.maximize
        curve = runner.get_complete_curve(progress).numpy()
        method = runner.method
        self._tracker.log_curve(self._metric_key, method.curve_unit, method.curve_grid, curve, maximize)
        if self._previous_progress is not None:
            metrics = _compute_rates(self._previous_progress, progress, now - self._previous_time)
            has_several_batches = len(progress.curve) < runner.trial_count
            if has_several_batches and progress.curve.numel():
                latest_values = progress.curve[:, -1:].to(torch.float64).numpy()
                metrics["batch_median"] = float(statistics.compute_median(latest_values, maximize)[0])
            self._tracker.log_progress(self._metric_key, runner.progress, metrics)
            self._next_report_time = now + MIN_INTERVAL_SECONDS
        self._previous_progress = progress
        self._previous_time = now


def _compute_rates(before: TrialProgress, after: TrialProgress, seconds: float) -> dict[str, float]:
    """Omits a negative rate, which occurs when a batch is repeated and its counts restart."""
    rates = {"evaluations_per_second": (after.evaluation_count - before.evaluation_count) / seconds}
    if after.step_count is not None:
        rates["steps_per_second"] = (after.step_count - (before.step_count or 0)) / seconds
    return {name: rate for name, rate in rates.items() if rate >= 0}
