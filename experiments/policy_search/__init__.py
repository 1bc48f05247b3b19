"""Compares whole policy searches with a tuned JAX search: `python -m experiments.policy_search --help`.

- `cases` lists the tasks, their target returns and the JAX search's tuned settings.
- `throughput` measures steps per second, and the time of a first call.
- `learning` measures return against time, which `chart` draws.
- `tuning` searches for the JAX search's settings.

The searches themselves are in `experiments.benchmark.contenders`.

torchswarm runs `minimize(task, max_steps=...)` with its defaults, in float64, and again in float32.
Speed-ups are those of the defaults. The peer is a float32 evolution strategy in one `jax.jit`, with mirrored
sampling, Adam, normalized observations and polynomial sin and cos.
It simulates about 1.5 times as many steps per second as evosax's `Open_ES` on Pendulum. Its settings come
from a short search for each case (`--tune`), so more tuning may improve them. The reacher and the lander are
written as a user's `Simulator`.

JAX's rate is that of its fastest population. The time to the target is that of the smallest budget, in steps
of √2, at which the median of 5 seeds reaches the target on 100 unseen episodes. It excludes compilation.
"""
