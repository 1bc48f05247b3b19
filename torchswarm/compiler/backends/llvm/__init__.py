"""The CPU back end: SIMD loops, compiled by LLVM through llvmlite.

Code generation, from the lowest level to the highest:

- `values` and `builder` wrap llvmlite's IR builder;
- `elementary` and `primitives` emit the IR's scalar operations;
- `statements` emits loop nests, and `phases` emits one function for each phase of a loop program;
- `main_loop` emits the function that calls the phases for each run and iteration.

Execution:

- `jit` compiles and loads the generated code, and `openmp` runs it on torch's threads;
- `tables` defines the records that the generated code reads, `launch_plan` lays them out, and `driver` fills
  in the tensors' addresses and launches;
- `chain` joins small launches into one call.
"""
