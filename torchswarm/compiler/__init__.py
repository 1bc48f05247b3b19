"""Compiles torch functions into CPU and CUDA kernels.

A function passes through four packages:

1. `frontend` traces the function (`trace`) on tensors without memory (`symbols`). It reduces torch's
   operators to a small set (`decompositions`), and lowers that set to lazy arrays (`operations`). A `guard`
   records the Python state that the function reads.
2. `ir` holds the lazy `arrays`, whose elements are expressions of typed primitives (`scalars`). Its
   `schedule` fuses the arrays into a `loop_program`, which is the same for every device.
3. `backends` generates LLVM IR or Triton source from a loop program, compiles it and launches it.
4. `runtime` drives these stages. It selects a back end (`dispatch`), runs `steps` over a batch of runs,
   caches traces (`trace_cache`) and kernels (`cache`), and compares compiled code with eager torch
   (`verification`).

Rollouts, the dynamic topology and the CPU's deduplication use custom kernels, which are written for each back
end in the `cpu` and `cuda` subpackages of `policies` and `swarm`. Such a kernel may call traced functions
that `frontend.unroll` has converted to straight-line code.

A function that can't be compiled raises `TraceError`. The runtime logs the reason, and runs the function in
eager torch.

`ir` imports no other stage, and `frontend` imports only `ir`. `backends` uses `ir` and the runtime's
services, and `runtime` imports a back end only when it is first needed.

Sizes and real constants are kernel arguments. New values cause recompilation only for a constant that becomes
0 or equal to another, for very short rows, and for a policy's layer sizes. A process that is denied
executable memory runs eagerly.
"""
