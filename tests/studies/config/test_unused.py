import pytest

from tests.studies.helpers import SCENARIO, SPHERE, read_rows, write_file

TWO_ITERATIONS = "swarm.iterations=2"


@pytest.mark.parametrize(
    ("command", "unused_keys"),
    [
        ("+experiment=controller tasks=[ackley] task.dim=5 trials=2", "tasks task.dim trials"),
        ("+experiment=controller ppo.updates=2 swarm={particles:5}", "ppo.updates swarm.particles"),
        (
            f"{SPHERE} ppo.updates=2 ppo.every=3 controller.updates=2",
            "ppo.updates ppo.every controller.updates",
        ),
        (f"{SPHERE} +agents.sphere=[sphere]", "agents"),
        ("+experiment=scenario1 methods=local ppo.hidden=4", "ppo.hidden"),
        (f"{SPHERE} methods=cmaes swarm.inertia=0.5 swarm.walls=clip", "swarm.inertia swarm.walls"),
        (
            f"{SPHERE} swarm.popsize=9 swarm.tolerance=1 swarm.algorithm=snes",
            "swarm.popsize swarm.tolerance swarm.algorithm",
        ),
        (
            f"{SPHERE} swarm.failure_threshold=3 swarm.topology=global",
            "swarm.failure_threshold swarm.topology",
        ),
        (f"{SPHERE} task.hidden=4 task.instance=2 task.numpy=true", "task.hidden task.instance task.numpy"),
        ("task.dim=5 task.rotate=1 task.maximize=false", "task.dim task.rotate task.maximize"),
        (f"{SPHERE} +define.tasks.sphere.steps=3", "define.tasks.sphere.steps"),
        ("+experiment=pendulum swarm.particles=20", "swarm.particles"),
        ("+experiment=pendulum methods=b define.methods.a.particles=20", "define.methods.a.particles"),
        ("-m tasks=sphere,ackley task.dim=2 task.hidden=4", "task.hidden"),
        ("+launcher=basic hydra.sweep.dir=x", "launcher hydra.sweep.dir"),
        ("-m seed=0,1 hydra.run.dir=x", "hydra.run.dir"),
        ("workers=2 timeout=5 on_error=skip", "workers timeout on_error"),
    ],
)
def test_unused_key_is_rejected(train, capsys, command, unused_keys):
    assert train(command, expected_status=1) is None
    stderr = capsys.readouterr().err
    assert stderr.count("has no effect") == len(unused_keys.split())
    assert [key for key in unused_keys.split() if f"{key} has no effect" not in stderr] == []


@pytest.mark.parametrize(
    "command",
    [
        f"{SPHERE} methods=[local,snes] swarm.inertia=0.5 swarm.popsize=9",
        f"{SPHERE} methods=random ppo.every=3",
        f"{SPHERE} task.hidden=4 name=h${{task.hidden}}",
        f"{SPHERE} +define.methods.local.particles=5",
        f"-m tasks=sphere,pendulum_swingup task.dim=2 task.hidden=2 {TWO_ITERATIONS}",
        f"+experiment=pendulum_ppo methods=cmaes trials=1 {TWO_ITERATIONS}",
        f"{SCENARIO} tasks=sphere methods=ppo +define.tasks.schwefel_2_22.shift=1",
    ],
)
def test_key_that_any_task_method_or_job_reads_is_accepted(train, command):
    assert list(train(command).rglob("results.csv"))


def test_user_experiment_file_is_checked_but_inherited_keys_are_not(train, tmp_path, capsys):
    template = "defaults: [pendulum_ppo, _self_]\ntrials: 1\nmethods: snes\nswarm: {iterations: 2, %s}"
    write_file(tmp_path / "conf/experiment/valid.yaml", template % "inertia: null")
    write_file(tmp_path / "conf/experiment/invalid.yaml", template % "inertia: 0.5")
    assert len(read_rows(train("--config-dir=conf +experiment=valid"))) == 1
    train("--config-dir=conf +experiment=invalid", expected_status=1)
    assert "swarm.inertia has no effect: inertia does not apply to snes" in capsys.readouterr().err


@pytest.mark.parametrize("method", ["cmaes", "snes", "pgpe"])
def test_evolution_strategies_apply_the_stopping_criteria(train, method):
    command = f"{SPHERE} methods={method} swarm.popsize=14"
    assert read_rows(train(f"{command} swarm.max_time=1e-9"))[0]["evaluations"] == "14"
    # The first generation, and then 4 iterations of 7 evaluations that improve by less than the tolerance.
    assert read_rows(train(f"{command} swarm.patience=4 swarm.tolerance=1e9"))[0]["evaluations"] == "42"
