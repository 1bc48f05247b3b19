"""Runs the CUDA tests and the GPU benchmark in under 8 minutes: `python -m experiments.gpu_check --help`.

- `supervisor` runs stages as child processes with timeouts.
- `worker` and `pytest_plugin` run in those processes, and save each result in the output directory.
- `benchmarks` lists the timed tables.
- `report` assembles the saved results.

The parent process imports neither torch nor JAX, so a fault of the GPU cannot block it.
"""
