"""The swarm's hand-written kernel for the Triton back end: the dynamic topology's graph update."""
