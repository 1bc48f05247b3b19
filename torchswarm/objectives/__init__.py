"""Objectives that kernels can fuse: torch functions, formulas and the built-in benchmark functions.

    objective   `Objective`, the interface of everything that maps points to costs
    fused       `fuse`, which compiles a torch function, with eager torch as the fallback
    formula     `Formula`, an objective defined by a term per coordinate and a reduction
    functions   the benchmark functions

`torchswarm.problem.function_adapter` wraps a user's plain function as an `Objective`.
"""
