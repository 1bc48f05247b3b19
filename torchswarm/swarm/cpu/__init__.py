"""The swarm's hand-written kernel for the LLVM back end: the dynamic topology's graph update."""
