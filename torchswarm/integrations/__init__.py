"""Adapters for SciPy, EvoTorch, Gymnasium and Matplotlib, which are imported on demand.

    scipy_optimize   `scipy_method`, a `method` for `scipy.optimize.minimize`
    evotorch         the searcher `PSO`, and `PolicyProblem`
    gymnasium_env    `SwarmEnv`, the episodes that controllers train on
    plotting         `plot_convergence` and `animate`

`_LAZY_MODULES` in `torchswarm/__init__.py` exports these names without importing their libraries.
"""
