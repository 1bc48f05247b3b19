"""Stage 3 of the compiler: emits loop programs as LLVM IR or Triton source, and launches the kernels.

Each back end's `driver` module provides `create_launcher` and `run_once`, which the runtime calls.
"""
