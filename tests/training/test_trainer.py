"""The reproducibility of a training."""

import pytest
import torch

import torchswarm as ts
from torchswarm import storage
from torchswarm.swarm.settings import Settings
from torchswarm.threads import use_threads
from torchswarm.training import general, paper
from torchswarm.training.controller_spec import ControllerSpec

CPU = torch.device("cpu")


def build_paper_trainer():
    training = paper.PaperTraining(updates=3, swarms=9)
    problems = paper.build_problems(ts.functions.rastrigin, 5, Settings(7, 60), training)
    return paper.build_trainer(problems, ControllerSpec(), training, 1, CPU)


def build_general_trainer():
    return general.build_trainer(general.GeneralTraining(updates=3, lessons=2, swarms=3), 1, CPU)


def finish_training(trainer):
    while not trainer.done:
        trainer.run_update()


def have_equal_weights(first_controller, second_controller):
    return all(map(torch.equal, first_controller.weights, second_controller.weights))


@pytest.mark.parametrize("build_trainer", [build_paper_trainer, build_general_trainer])
def test_resumed_training_equals_uninterrupted_training(build_trainer, tmp_path):
    uninterrupted = build_trainer()
    finish_training(uninterrupted)

    interrupted = build_trainer()
    interrupted.run_update()
    storage.save_file(tmp_path / "checkpoint.pt", "checkpoint", interrupted.state_dict())
    resumed = build_trainer()
    resumed.load_state_dict(storage.load_file(tmp_path / "checkpoint.pt", "checkpoint"))
    finish_training(resumed)
    resumed.build_controller().save(tmp_path / "controller.pt")
    controller = ts.Learned.load(tmp_path / "controller.pt")

    assert resumed.log == uninterrupted.log
    assert have_equal_weights(controller, uninterrupted.build_controller())
    assert not controller.weights[0].equal(interrupted.build_controller().weights[0])


def test_training_is_independent_of_thread_count():
    controllers = []
    for thread_count in (1, 2):
        with use_threads(thread_count):
            trainer = general.build_trainer(
                general.GeneralTraining(lessons=3, swarms=48, minibatches=1), 0, CPU
            )
            trainer.run_update()
        controllers.append(trainer.build_controller())
    assert have_equal_weights(*controllers)
