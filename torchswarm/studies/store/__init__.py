"""The output directories of runs and sweeps, and the files that are stored in them."""
