"""Rollouts in a Gymnasium `VectorEnv`, which steps a batch of episodes in one call.

A slot is one of the `num_envs` sub-environments. A round resets all slots, and runs one episode in each.

Any autoreset mode works. Tensors stay on their device, which `device="auto"` follows, and other arrays go
through NumPy. A task creates two sub-environments to read the spaces, recreates the environment at the
search's size, and keeps that instance until `close()`. If `num_envs` is fixed, batches are padded or split.

Reproducibility depends on the seeds that `reset` accepts:

- With a list of seeds, the episodes equal those without `vectorized`.
- With one seed, runs on new episodes are independent and resumable, but play in turn. `task(weights)` and
  `noisy=False` depend on the batch, and `score` depends on `num_envs`.
- With no effective seed, as in EnvPool, runs depend on their batch and do not resume exactly.
"""
