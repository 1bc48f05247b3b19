"""The episode loops of the Triton backend.

`episodes` selects one of three implementations of `EpisodeKernel`, by the network's size:

- `fused` runs whole episodes in one launch, with the weights in registers. One thread holds a small network,
  and several threads share a wide network as the `tiles` that `registers` plans.
- `stepwise` leaves a larger network in memory, and launches several kernels for each step.

All of them read and write a `RolloutBatch` through `batch`, and generate their source with `source`.

A small network has up to about 200 weights (80 in float64), a wide one is shared by 2 to 256 threads, and 256
× 256 is too large for registers.
"""
