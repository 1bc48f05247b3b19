"""Times torchswarm against other libraries (peers): `python -m experiments.benchmark --help`.

- `workloads` describes the work to be timed.
- `contenders` holds each library's implementation of the workloads.
- `suites` pairs workloads with contenders, in the data types of `tables`.
- `precompile` fills the compilation caches, and `timing` measures a contender.
- `machine` and `report` format the output.

A row comes from one run, at equal dtype, through torchswarm's public API. A figure is the best of three or
more calls (fewer beyond 3 s) of the fastest variant, excluding compilation. The JAX peers use sharding over
cores, cache-sized blocks, the widest vectors and whole compiled loops. Their "poly" variants also get
polynomial sin and cos, as torchswarm has. EvoX runs at the faster of eager torch and `torch.compile`.

evosax draws two random numbers per particle and ignores bounds, so torchswarm's speed-up over it is measured
at equal work, with `draws="particle"`.

The curve fits have a three-parameter decay, 16 samples, 20 particles and 100 iterations, and evosax runs
global best under `vmap`. In the rollouts, tanh limits both torchswarm and the poly peer, and only the
two-layer network had no part in the tuning.
"""
