"""COCO's performance measure: the fraction of a fixed set of error targets that a search reaches."""

import numpy as np

TARGETS = 10.0 ** (np.arange(-40, 11) / 5)  # COCO's 51 targets, from 1e-8 to 1e2 with five per decade


def compute_fraction_reached(errors: np.ndarray) -> np.ndarray:
    """Return for each of `errors` the fraction of `TARGETS` that are at least as large; 0 for a NaN."""
    return (len(TARGETS) - np.searchsorted(TARGETS, errors)) / len(TARGETS)
