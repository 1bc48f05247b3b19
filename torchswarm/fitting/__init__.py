"""Batches of nonlinear least-squares fits.

From the call to the result:

- `api` defines `curve_fit` and `least_squares`. `parameters` parses bounds and initial points, `model` wraps
  the user's function, and `observations` reads the data in chunks. Together they are a `problem`.
- `driver` fits each chunk, and assembles the `result` with its `covariance`.
- `multistart` runs local fits from `starts` until they agree, and passes the other fits to `swarm_search`.
  Both keep each fit's best minimum in a `search`.

A local fit repeats two operations: a pass over the samples that sums the normal equations of one of the
`losses`, and the step in `levenberg_marquardt`. `solver` selects one of two implementations of that loop:

- a kernel of `cpu` or `cuda`, for which `tracing` differentiates the model and unrolls the step;
- `eager`, in torch, with `jacobians` from autograd or `finite_differences`.

`row_functions` compiles the other small per-fit computations on a CPU.
"""
