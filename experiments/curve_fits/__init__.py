"""Times batches of curve fits beside JAX, Optimistix and SciPy: `python -m experiments.curve_fits --help`.

- `models` defines the cases, and `jax_peers` the peers in JAX.
- `comparison` measures each case's time and quality, and `scaling` the first call, one fit and a million.
"""
