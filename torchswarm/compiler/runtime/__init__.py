"""Stage 4: selects a back end, runs steps, caches traces and kernels, and verifies compiled code."""
