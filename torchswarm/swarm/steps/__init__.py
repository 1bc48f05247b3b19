"""The steps of an iteration. Each is a function of the state of one run, which the compiler can fuse."""
