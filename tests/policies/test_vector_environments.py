"""Policy tasks in vector environments: autoreset modes, seeds, array types, devices and lifetimes."""

import functools
import gc
import pickle

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array
from torch import nn

import torchswarm as ts
from tests.devices.conftest import clear_device_caches, gpu, unchecked_gpu  # noqa: F401
from tests.policies.environments import RecallEnv, RecordingEnv, SlideEnv
from tests.policies.weights import draw_weights
from torchswarm.policies.environments.vector.capabilities import SeedMode
from torchswarm.policies.environments.vector.observations import BatchFlattener
from torchswarm.trees import map_tree


class TensorSlideEnv:
    """A duck-typed simulator of tensors, which takes one seed and overwrites its buffers in place.

    Slot i's episode lasts 3 + i % 4 steps. Afterwards the slot's rewards and observations are NaN.
    """

    single_observation_space = spaces.Box(-np.inf, np.inf, (2,))
    single_action_space = spaces.Box(-1, 1, (1,))
    max_episode_steps = 40

    def __init__(self, num_envs, device="cpu", mode=AutoresetMode.SAME_STEP, events=None, accepts_mask=True):
        self.num_envs = num_envs
        self.device = device
        self.metadata = {"autoreset_mode": mode}
        self.accepts_mask = accepts_mask
        self.events = [] if events is None else events
        self.events.append(num_envs)
        self.observations = torch.zeros(num_envs, 2, device=device)
        self.lengths = 3 + torch.arange(num_envs, device=device) % 4
        self.step_count = 0
        self.mask_count = 0

    def reset(self, seed=None, options=None):
        if options and self.accepts_mask:
            self.observations.masked_fill_(options["reset_mask"][:, None], torch.nan)
            self.mask_count += 1
            return self.observations, {}
        starts = np.random.default_rng(None if seed is None else int(seed)).uniform(-1, 1, self.num_envs)
        self.observations[:, 0] = torch.tensor(starts, device=self.device)
        self.observations[:, 1] = 0
        self.step_count = 0
        return self.observations, {}

    def step(self, actions):
        assert actions.dtype == torch.float32
        assert actions.shape == (self.num_envs, 1)
        assert actions.device == self.observations.device
        self.step_count += 1
        self.observations[:, 0] += 0.3 * actions[:, 0]
        self.observations[:, 1] += 1
        rewards = -self.observations[:, 0].abs()
        is_done = self.lengths <= self.step_count
        self.observations.masked_fill_(is_done[:, None], torch.nan)
        return self.observations, rewards, is_done, torch.zeros_like(is_done), {}

    def close(self):
        self.events.append("close")


class RecurrentPolicy(nn.Module):
    def __init__(self, input_count, output_count):
        super().__init__()
        self.cell = nn.GRUCell(input_count, 3)
        self.head = nn.Linear(3, output_count)

    def forward(self, observations, state=None):
        state = self.cell(observations, state)
        return self.head(state), state


def vectorize_environment(create_environment, mode=AutoresetMode.NEXT_STEP):
    return lambda num_envs: SyncVectorEnv([create_environment] * num_envs, autoreset_mode=mode)


def create_tensor_task(**keywords):
    return ts.PolicyTask(TensorSlideEnv, 3, vectorized=True, env_kwargs=keywords)


def make_episode_ids(policy_count, episode_count):
    return torch.arange(policy_count * episode_count, dtype=torch.int32).view(policy_count, episode_count)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("environment_class", [SlideEnv, RecallEnv])
def test_seed_lists_give_the_episodes_of_ordinary_environments(environment_class, mode):
    ordinary_task = ts.PolicyTask(environment_class, 3, steps=9)
    task = ts.PolicyTask(vectorize_environment(environment_class, mode), 3, steps=9, vectorized=True)
    for policy_count in (5, 3, 17):  # a new size, padding, and two rounds
        arguments = (draw_weights(task, policy_count), make_episode_ids(policy_count, 3), 7)
        expected = ordinary_task.run_episodes(*arguments)
        actual = task.run_episodes(*arguments)
        assert actual.returns.equal(expected.returns)
        assert actual.sums.equal(expected.sums)
    weights = draw_weights(task, 2, 2)
    assert task.score(weights, 5).equal(ordinary_task.score(weights, 5))
    assert task(weights).equal(ordinary_task(weights))
    assert task(weights[:0]).shape == (0, 2)


def test_recurrent_search_equals_that_in_an_ordinary_environment():
    module = RecurrentPolicy(4, 2)
    ordinary_task = ts.PolicyTask(RecallEnv, module=module, steps=3)
    task = ts.PolicyTask(vectorize_environment(RecallEnv), module=module, steps=3, vectorized=True)
    expected, actual = (
        ts.minimize(f, max_steps=200, particles=6, runs=2, seed=1) for f in (ordinary_task, task)
    )
    torch.testing.assert_close(actual.x, expected.x)


def test_asynchronous_environment_follows_seed_lists():
    keywords = {"vectorization_mode": "async", "num_envs": 2, "vector_kwargs": {"context": "fork"}}
    task = ts.PolicyTask("MountainCar-v0", vectorized=True, env_kwargs=keywords)
    assert task.episode_length == 200
    arguments = (draw_weights(task, 3), make_episode_ids(3, 1), 5)
    expected = ts.PolicyTask("MountainCar-v0").run_episodes(*arguments)
    assert task.run_episodes(*arguments).sums.equal(expected.sums)
    task.close()


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3]], start=[[1, 0]]),
        spaces.MultiBinary(2),
        spaces.Box(-1, 2, (2, 2)),
        spaces.Box(0, 5, (2,), np.int32),
    ],
)
def test_actions_belong_to_their_space(space):
    actions = []
    create_environment = vectorize_environment(functools.partial(RecordingEnv, space, actions))
    task = ts.PolicyTask(create_environment, (), steps=2, vectorized=True)
    task(draw_weights(task, 3))
    assert len(actions) == 3 * 8 * 2
    assert all(action in space for action in actions)


def test_flattened_batches_equal_gymnasium_s():
    parts = (
        spaces.Discrete(3, start=2),
        spaces.MultiDiscrete([[2, 3]], start=[[1, -1]]),
        spaces.MultiBinary(2),
    )
    numeric_space = spaces.Dict(b=spaces.Tuple(parts), a=spaces.Box(0, 1, (2, 3)), c=spaces.Box(0, 1, ()))
    for space in (numeric_space, spaces.Tuple([numeric_space, spaces.Text(3)])):
        space.seed(0)
        samples = [space.sample() for _ in range(4)]
        expected = np.stack([spaces.flatten(space, sample) for sample in samples])
        batch = concatenate(space, samples, create_empty_array(space, 4))
        flatten = BatchFlattener(space)
        np.testing.assert_array_equal(flatten(batch), expected)
        np.testing.assert_array_equal(flatten(samples[0]), expected[0])
        if space is numeric_space:
            np.testing.assert_array_equal(flatten(map_tree(torch.from_numpy, batch)).numpy(), expected)


def test_id_gives_the_time_limit_and_steps_can_extend_it():
    assert ts.PolicyTask("CartPole-v1", vectorized=True).episode_length == 500
    assert (
        ts.PolicyTask("CartPole-v1", vectorized=True, env_kwargs={"max_episode_steps": 7}).episode_length == 7
    )
    task = ts.PolicyTask("MountainCar-v0", vectorized=True, steps=205)
    assert task.score(torch.zeros(task.dim), 2) == -205


def test_search_solves_vector_cartpole_and_exports_the_policy(tmp_path):
    task = ts.PolicyTask("CartPole-v1", vectorized=True, steps=100)
    assert task.rollout.capabilities.seed_mode is SeedMode.SHARED
    result = ts.minimize(task, max_steps=60_000, seed=0)
    assert task.score(result.x) > 95
    assert task.replay(result.x) == task.score(result.x)
    task.save(result.x, tmp_path / "policy.pt")
    environment = gymnasium.make_vec("CartPole-v1", 5)
    observations, _ = environment.reset(seed=0)
    actions = task.to_module(result.x)(observations)
    assert actions.equal(ts.load_policy(tmp_path / "policy.pt")(observations))
    environment.step(actions.numpy())


@pytest.mark.parametrize("accepts_mask", [True, False])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_only_the_first_episode_of_a_slot_counts(mode, accepts_mask):
    task = create_tensor_task(num_envs=6, mode=mode, accepts_mask=accepts_mask)
    assert task.rollout.capabilities.needs_partial_resets == (mode is AutoresetMode.DISABLED and accepts_mask)
    results = task.run_episodes(draw_weights(task, 5), make_episode_ids(5, 1), 5)
    assert results.returns.isfinite().all()
    step_counts, clock_sums, _ = results.sums[:, :, 1].unbind(1)
    assert sorted(step_counts.tolist()) == [3, 3, 4, 5, 5]
    assert clock_sums.equal(step_counts * (step_counts - 1) / 2)


def test_all_policies_get_the_same_test_episodes_with_one_seed():
    task = create_tensor_task(num_envs=4)
    weights = draw_weights(task, 3)
    assert task.score(weights, 10).equal(torch.stack([task.score(policy, 10) for policy in weights]))
    returns = task.run_episodes(weights[:1], make_episode_ids(1, 10), 9).returns
    assert len(returns.unique()) == 10  # each of the three rounds has its own seed


def test_runs_with_one_seed_are_independent_and_resumable(tmp_path):
    create_task = functools.partial(ts.PolicyTask, "CartPole-v1", 3, vectorized=True, steps=30)
    options = {"max_steps": 4000, "particles": 12, "seed": 3}
    task = create_task()
    batch = ts.minimize(task, runs=3, **options)
    task.score(draw_weights(task), 1000)  # enlarges the instance
    assert ts.minimize(task, first_run=2, **options).x.equal(batch.x[2])

    swarm = ts.Swarm(task, runs=3, **options)
    swarm.run(task, 4)
    swarm.save(tmp_path / "swarm.pt")
    assert ts.Swarm.load(tmp_path / "swarm.pt").run(create_task()).x.equal(batch.x)


def test_max_steps_counts_only_the_steps_of_running_episodes():
    log = []
    ordinary_task = ts.PolicyTask(SlideEnv, steps=9, env_kwargs={"log": log})
    expected = ts.minimize(ordinary_task, max_steps=2000, seed=0)
    task = ts.PolicyTask(
        vectorize_environment(SlideEnv), steps=9, vectorized=True, env_kwargs={"num_envs": 7}
    )
    actual = ts.minimize(task, max_steps=2000, seed=0)
    assert actual.steps == log.count("step")
    assert actual.x.equal(expected.x)


def test_instance_is_created_rarely_and_never_twice_at_once():
    events = []
    task = create_tensor_task(events=events)
    for _ in range(2):
        result = ts.minimize(task, iterations=3, particles=12, runs=2, seed=0)
        task.score(result.x)
    assert events == [2, "close", 96]
    task.close()
    task.score(result.x)
    del task, result
    gc.collect()
    assert events == [2, "close", 96, "close", 96, "close"]


@pytest.mark.parametrize("is_size_ignored", [True, False])
def test_instance_of_a_fixed_size_is_created_once(is_size_ignored):
    events = []
    if is_size_ignored:
        task = ts.PolicyTask(lambda _: TensorSlideEnv(5, events=events), vectorized=True)
    else:
        task = ts.PolicyTask(functools.partial(TensorSlideEnv, num_envs=5, events=events), vectorized=True)
    result = ts.minimize(task, max_steps=3000, seed=0)
    assert task.score(result.x, 500).isfinite()
    assert events == [5]


def test_large_budget_fills_a_batched_simulator():
    def get_particle_count(task, max_steps):
        return ts.Swarm(task, max_steps=max_steps).settings.particles

    assert get_particle_count(create_tensor_task(), 10**5) == 12
    assert get_particle_count(create_tensor_task(), 10**7) == 312
    assert get_particle_count(create_tensor_task(num_envs=128), 10**7) == 126


def test_pickled_task_creates_its_own_instance():
    task = ts.PolicyTask("CartPole-v1", vectorized=True, steps=20)
    weights = draw_weights(task, 3)
    expected = task(weights)
    assert pickle.loads(pickle.dumps(task))(weights).equal(expected)


def test_runs_share_rounds_if_seeds_are_ignored():
    class UnseededEnv(TensorSlideEnv):
        def reset(self, seed=None, options=None):
            return super().reset()

    events = []
    task = ts.PolicyTask(UnseededEnv, vectorized=True, env_kwargs={"events": events})
    ts.minimize(task, max_steps=1000, particles=6, runs=3)
    assert events == [2, "close", 18]


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("is_recurrent", [False, True])
def test_tensors_stay_on_the_gpu(gpu, monkeypatch, mode, is_recurrent):  # noqa: F811
    module = RecurrentPolicy(2, 1) if is_recurrent else None
    create_task = functools.partial(ts.PolicyTask, TensorSlideEnv, module=module, vectorized=True)
    cpu_task = create_task(env_kwargs={"mode": mode, "num_envs": 6})
    task = create_task(env_kwargs={"mode": mode, "num_envs": 6, "device": gpu})
    weights = draw_weights(task, 5)
    expected = cpu_task.run_episodes(weights, make_episode_ids(5, 1), 40)
    synchronizations = []
    for name in ("__bool__", "item", "tolist"):
        method = getattr(torch.Tensor, name)

        def record_call(tensor, method=method):
            synchronizations.append(tensor.is_cuda)
            return method(tensor)

        monkeypatch.setattr(torch.Tensor, name, record_call)
    actual = task.run_episodes(weights.to(gpu), make_episode_ids(5, 1), 40)
    if mode is not AutoresetMode.DISABLED:
        assert sum(synchronizations) == 1
    assert actual.returns.device == gpu
    torch.testing.assert_close(actual.returns.cpu(), expected.returns)
    torch.testing.assert_close(actual.sums.cpu(), expected.sums)


@pytest.mark.parametrize(("device", "expected_type"), [("auto", "cuda"), (None, "cpu")])
def test_auto_device_follows_the_environment(gpu, device, expected_type):  # noqa: F811
    task = create_tensor_task(device=gpu)
    result = ts.minimize(task, iterations=2, particles=4, device=device)
    assert result.x.device.type == expected_type
    assert np.isfinite(result.score)


def test_foreign_arrays_are_converted_or_rejected():
    class ForeignArray:
        def __init__(self, values, is_convertible):
            self.values = values
            self.is_convertible = is_convertible

        def __array__(self, dtype=None, copy=None):
            if not self.is_convertible:
                raise TypeError("implicit conversion is not allowed")
            return self.values

    def create_environment(num_envs, is_convertible):
        return gymnasium.wrappers.vector.TransformReward(
            gymnasium.make_vec("CartPole-v1", num_envs), lambda rewards: ForeignArray(rewards, is_convertible)
        )

    create_task = functools.partial(ts.PolicyTask, create_environment, vectorized=True, steps=3)
    task = create_task(env_kwargs={"is_convertible": True})
    assert task(draw_weights(task)) == 3
    with pytest.raises(TypeError, match=r"ForeignArray.*implicit conversion.*from_dlpack"):
        create_task(env_kwargs={"is_convertible": False})(draw_weights(task))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"max_episode_steps": None}, "needs steps="),
        ({"single_action_space": None}, "has no single_action_space"),
        ({"single_observation_space": spaces.Box(0, 1, (3,))}, r"shape \[2, 2\].* give \[2, 3\]"),
        ({"reset": lambda self, seed: self.observations}, r"must return \(observations, info\)"),
        ({"step": lambda self, actions: (actions,) * 4}, "not 4 values"),
        ({"step": lambda self, actions: (actions,) * 5}, r"rewards of shape \[8, 1\]; expected \[8\]"),
    ],
)
def test_invalid_environment_is_reported_and_closed(attributes, message):
    events = []

    def evaluate_policy():
        environment_class = type("InvalidEnv", (TensorSlideEnv,), attributes)
        task = ts.PolicyTask(environment_class, vectorized=True, env_kwargs={"events": events})
        task(draw_weights(task))

    with pytest.raises((TypeError, ValueError), match=message):
        evaluate_policy()
    assert events[-1] == "close"


def test_invalid_arguments_are_reported():
    with pytest.raises(TypeError, match="pass vectorized=True"):
        ts.PolicyTask(lambda: gymnasium.make_vec("CartPole-v1"))
    with pytest.raises(ValueError, match="'Missing-v0' can't be created with vectorized=True"):
        ts.PolicyTask("Missing-v0", vectorized=True)
    with pytest.raises(ValueError, match="after 40 steps, fewer than steps=41"):
        ts.PolicyTask(TensorSlideEnv, vectorized=True, steps=41)
    with pytest.raises(ValueError, match="num_envs=0"):
        create_tensor_task(num_envs=0)
    with pytest.raises(ValueError, match="is a Simulator"):
        ts.PolicyTask(ts.PolicyTask("CartPole-v1").rollout.simulator, vectorized=True)
