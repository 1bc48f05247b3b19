"""The hypervolume of fronts that are padded with rows of NaN, relative to the best front that is known."""

from collections.abc import Iterable, Sequence

import moocore
import numpy as np

REFERENCE_FACTOR = 1.1  # the customary reference point is 10% of the front's range beyond its nadir
_MAX_EXACT_OBJECTIVES = 5  # the time of the exact computation is exponential in the objectives
_APPROXIMATION_SAMPLES = 2**14  # directions; the error is then about 1%


def remove_padding(front: np.ndarray) -> np.ndarray:
    return front[~np.isnan(front).any(1)]


def find_reference_box(fronts: Iterable[np.ndarray], maximize: Sequence[bool]) -> np.ndarray:
    """Return the ideal point and the reference point [2, K] of the non-dominated union of `fronts` [n, K].

    The result is NaN if there is no point. An objective without a range gets a range of 1.
    """
    values = remove_padding(np.concatenate(list(fronts))).astype(np.float64)
    if not len(values):
        return np.full((2, len(maximize)), np.nan)
    signs = np.where(maximize, -1, 1)
    costs = moocore.filter_dominated(values * signs)
    ranges = np.ptp(costs, axis=0)
    ideal = costs.min(0)
    return signs * np.stack([ideal, ideal + REFERENCE_FACTOR * np.where(ranges > 0, ranges, 1)])


def compute_hypervolumes(fronts: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return the volume [...] that each of `fronts` [..., n, K] dominates, as a fraction of `box` [2, K]."""
    ideal, reference = box
    normalized = (fronts - ideal) / (reference - ideal)
    volumes = np.zeros(fronts.shape[:-2])
    for index in np.ndindex(volumes.shape):
        front = normalized[index]
        front = front[(front < 1).all(1)]
        if len(front) and len(ideal) <= _MAX_EXACT_OBJECTIVES:
            volumes[index] = moocore.hypervolume(front, ref=1)
        elif len(front):
            volumes[index] = moocore.hv_approx(front, ref=1, nsamples=_APPROXIMATION_SAMPLES)
    return volumes
