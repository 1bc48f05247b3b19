"""The training of the topology paper's agents."""

import pytest
import torch

import torchswarm as ts
from torchswarm.controllers.inference import MemorySections, get_section_sizes
from torchswarm.swarm.settings import Settings
from torchswarm.training import paper
from torchswarm.training.controller_spec import ControllerSpec
from torchswarm.training.problems.training_problem import TrainingProblem


def build_trainer(**options):
    training = paper.PaperTraining(swarms=128, epochs=1, minibatches=1, **options)
    problems = paper.build_problems(ts.functions.rastrigin, 5, Settings(7, 150), training)
    return paper.build_trainer(problems, ControllerSpec(), training, 1, torch.device("cpu"))


def record_calls(monkeypatch, owner, name):
    """Wraps the method `name` of `owner`, and returns the list that receives each call's arguments."""
    original = getattr(owner, name)
    calls = []

    def record_call(*arguments):
        calls.append(arguments)
        return original(*arguments)

    monkeypatch.setattr(owner, name, record_call)
    return calls


@pytest.mark.parametrize("hold", [1, 5])
def test_actions_in_loss_are_independent_of_previous_action(hold, monkeypatch):
    """The initial policy is uniform. Held actions in the loss would make the critic's error a gradient."""
    trainer = build_trainer(hold=hold)
    calls = record_calls(monkeypatch, trainer.ppo, "_compute_loss")
    trainer.run_update()

    [(minibatch,)] = calls
    sizes = get_section_sizes(ControllerSpec.features, action_count=3)
    sections = MemorySections(*minibatch.inputs[:, : sum(sizes)].split(sizes, 1))
    repeat_count = sections.last_action.gather(1, minibatch.actions[:, None]).sum()
    assert float(repeat_count / sections.last_action.sum()) == pytest.approx(1 / 3, abs=0.08)
    assert len(sections.context.unique()) == 15  # the loss covers every decision index


def test_action_changes_only_at_sampled_steps(monkeypatch):
    trainer = build_trainer(hold=5)
    torch.nn.init.zeros_(trainer.ppo.actor[-2])
    calls = record_calls(monkeypatch, trainer.ppo, "update_networks")
    trainer.run_update()

    [(batches,)] = calls
    changed_mask = batches[0].actions.diff(dim=0) != 0
    sampled_mask = batches[0].sampled_mask[1:]
    assert float(sampled_mask.float().mean()) == pytest.approx(1 / 5, abs=0.01)
    assert changed_mask[sampled_mask].any()
    assert not changed_mask[~sampled_mask].any()


def test_logged_return_is_final_log_error_on_training_function(monkeypatch):
    trainer = build_trainer()
    calls = record_calls(monkeypatch, TrainingProblem, "compute_best_score")
    row = trainer.run_update()

    first_problem = trainer.curriculum(None)[0]
    engine = next(engine for problem, engine in calls if problem is first_problem)
    expected = -(engine.state.found.score.cost.double() + first_problem.error_floor).log10().mean()
    assert row["return"] == pytest.approx(float(expected), rel=1e-5)
