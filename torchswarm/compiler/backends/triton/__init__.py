"""The CUDA back end: emits loop programs as Triton source, and launches the kernels.

Code generation, from the lowest level to the highest:

- `libdevice` provides the math functions, and `primitives` emits the IR's scalar operations;
- `tiles` chooses how a loop nest is divided, and `statements` emits the loops;
- `phases` emits the functions for each phase of a loop program;
- `parameters` collects a kernel's parameters, and `entry_points` emits the kernels that call the phases.

Execution:

- `kernel` loads generated source and launches its kernels, and `graphs` replays launches as CUDA graphs;
- `driver` chooses between one fused kernel and a kernel for each group of phases.

To tell them from loop programs, the instances of a kernel in a launch's grid ("programs" in Triton's
documentation) are called thread blocks here.

Generated loops whose length is not a constant are `while` loops, because the interpreter of Triton 3.6 cannot
run such a `range`.

The constants that are marked as estimates have not been tuned on a GPU.
"""
