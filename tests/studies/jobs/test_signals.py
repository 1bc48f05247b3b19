import signal
import time
from pathlib import Path
from unittest.mock import MagicMock

import pytest

from tests.studies.helpers import SPHERE, raise_signal_at_step, read_best_values
from torchswarm.studies.jobs import signals
from torchswarm.studies.trials.trial_runner import TrialRunner

pytestmark = pytest.mark.usefixtures("one_iteration_per_step")


@pytest.fixture
def slurm_environment():
    """A mock of Submitit's job environment, for which Submitit's real signal handlers are installed."""
    submitit = pytest.importorskip("submitit")
    signal_numbers = (signal.SIGTERM, signal.SIGCONT, signal.SIGUSR2)
    previous_handlers = {number: signal.getsignal(number) for number in signal_numbers}
    environment = MagicMock(global_rank=0, _usr_sig=lambda: signal.SIGUSR2)
    submission = MagicMock(function=object(), _timeout_min=60, _timeout_countdown=3)
    submitit.JobEnvironment._handle_signals(environment, MagicMock(), submission)
    yield environment
    for number, handler in previous_handlers.items():
        signal.signal(number, handler)


def test_preempted_job_saves_a_checkpoint_and_continues(train, slurm_environment, monkeypatch, capsys):
    raise_signal_at_step(monkeypatch, TrialRunner, 5, signal.SIGTERM)
    directory = train(SPHERE)
    assert "local: 20% in" in capsys.readouterr().out
    assert read_best_values(directory) == read_best_values(train(SPHERE))


def test_job_saves_a_checkpoint_before_requeuing(train, slurm_environment, monkeypatch):
    steps = raise_signal_at_step(monkeypatch, TrialRunner, 5, signal.SIGUSR2)
    with pytest.raises(SystemExit):
        train(f"{SPHERE} hydra.run.dir=run")
    assert slurm_environment._requeue.call_count == 1
    train(f"{SPHERE} hydra.run.dir=run")
    assert len(steps) == 25
    assert read_best_values(Path("run")) == read_best_values(train(SPHERE))


def test_requeue_signal_interrupts_a_long_step_after_the_timeout(train, slurm_environment, monkeypatch):
    def raise_signal_and_sleep(runner):
        signal.raise_signal(signal.SIGUSR2)
        time.sleep(60)

    monkeypatch.setattr(signals, "_REQUEUE_TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(TrialRunner, "step", raise_signal_and_sleep)
    start_time = time.monotonic()
    with pytest.raises(SystemExit):
        train(SPHERE)
    assert slurm_environment._requeue.call_count == 1
    assert time.monotonic() - start_time < 30
