"""Summary statistics and rank tests of trials. A NaN is a failed trial, and ranks below every number.

Only the rank tests import SciPy, which takes longer to load than a one-trial report takes to write.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

WINS = "wins"
LOSES = "loses"
TIES = "ties"
MIN_ERROR = 1e-8  # COCO's final target: smaller errors count as solved, and so as equal
_MAX_EXACT_PAIRS = 50  # SciPy's default limit for the exact distribution of the signed-rank statistic


@dataclass(frozen=True)
class RankTestResult:
    """The result of a two-sided test of a first sample against a second."""

    p_value: float
    effect_size: float  # rank-biserial correlation: +1 if the first sample always wins, −1 if it always loses

    def get_outcome(self, alpha: float) -> str:
        """Return `WINS`, `LOSES` or `TIES` for the first sample, at the significance level `alpha`."""
        if self.p_value >= alpha:
            return TIES
        return WINS if self.effect_size > 0 else LOSES


def convert_to_costs(values: np.ndarray, maximize: bool) -> np.ndarray:
    """Return `values` in float64, negated if `maximize`, and with +inf for NaN."""
    values = np.asarray(values, dtype=np.float64)
    if maximize:
        values = -values
    return np.where(np.isnan(values), np.inf, values)


def compute_quantiles(values: np.ndarray, levels: Sequence[float], maximize: bool = False) -> np.ndarray:
    """Return quantiles over the first axis of `values`, where level 0 is the best and level 1 the worst.

    `np.quantile` returns NaN next to an infinite value, even at a level that needs no interpolation.
    """
    sorted_costs = np.sort(convert_to_costs(values, maximize), axis=0)
    positions = np.asarray(levels) * (len(sorted_costs) - 1)
    lower = sorted_costs[np.floor(positions).astype(int)]
    upper = sorted_costs[np.ceil(positions).astype(int)]
    upper_weights = np.expand_dims(positions % 1, tuple(range(1, sorted_costs.ndim)))
    with np.errstate(invalid="ignore", over="ignore"):
        costs = np.where(lower == upper, lower, lower * (1 - upper_weights) + upper * upper_weights)
    return -costs if maximize else costs


def compute_median(values: np.ndarray, maximize: bool = False) -> np.ndarray:
    """Return the median over the first axis of `values`."""
    return compute_quantiles(values, [0.5], maximize)[0]


def summarize_values(values: np.ndarray, maximize: bool = False) -> dict[str, float]:
    """Return "mean" and "std" (ddof=1) of the finite `values`, and "median", "best", "worst" of all."""
    finite_values = np.asarray(values, dtype=np.float64)[np.isfinite(values)]
    # Division by a power of two is exact, and keeps the squares of values such as 1e200 finite.
    _, exponent = np.frexp(np.abs(finite_values).max(initial=0))
    scale = 2.0 ** (int(exponent) - 1)
    median, best, worst = compute_quantiles(values, [0.5, 0, 1], maximize).tolist()
    summary = {"mean": np.nan, "std": np.nan, "median": median, "best": best, "worst": worst}
    if len(finite_values) > 0:
        summary["mean"] = float(np.mean(finite_values / scale)) * scale
    if len(finite_values) > 1:
        summary["std"] = float(np.std(finite_values / scale, ddof=1)) * scale
    return summary


def run_signed_rank_test(first: np.ndarray, second: np.ndarray, maximize: bool = False) -> RankTestResult:
    """Run Wilcoxon's signed-rank test on trials that are paired by index. Tied pairs are dropped."""
    from scipy import stats

    first_costs = convert_to_costs(first, maximize)
    second_costs = convert_to_costs(second, maximize)
    is_different = first_costs != second_costs
    if not is_different.any():
        return RankTestResult(p_value=1.0, effect_size=0.0)
    with np.errstate(over="ignore"):
        differences = second_costs[is_different] - first_costs[is_different]
    ranks = stats.rankdata(np.abs(differences))
    signed_ranks = np.sign(differences) * ranks  # unlike the differences, always finite
    is_exact = len(ranks) <= _MAX_EXACT_PAIRS and len(np.unique(ranks)) == len(ranks)
    test = stats.wilcoxon(signed_ranks, method="exact" if is_exact else "approx", correction=True)
    return RankTestResult(float(test.pvalue), float(signed_ranks.sum() / ranks.sum()))


def run_rank_sum_test(first: np.ndarray, second: np.ndarray, maximize: bool = False) -> RankTestResult:
    """Run Wilcoxon's rank-sum (Mann-Whitney) test on independent trials."""
    from scipy import stats

    ranks = stats.rankdata(convert_to_costs(np.concatenate([first, second]), maximize))
    if np.ptp(ranks) == 0:
        return RankTestResult(p_value=1.0, effect_size=0.0)
    test = stats.mannwhitneyu(ranks[len(first) :], ranks[: len(first)])
    return RankTestResult(float(test.pvalue), float(2 * test.statistic / (len(first) * len(second)) - 1))


def run_precedence_test(
    values: np.ndarray, reference_median: float, reference_size: int, maximize: bool = False
) -> float:
    """Return the two-sided p-value of `values` against another sample, of which only the median is known.

    `reference_size` is that sample's size, and must be odd. If both samples have one continuous distribution,
    the number of `values` that are better than `reference_median` is beta-binomial.
    """
    from scipy import stats

    if reference_size % 2 == 0:
        raise ValueError(f"reference_size must be odd, got {reference_size}")
    costs = convert_to_costs(values, maximize)
    reference_cost = convert_to_costs(np.array(reference_median), maximize)
    tail_count = min(int((costs <= reference_cost).sum()), int((costs >= reference_cost).sum()))
    median_rank = (reference_size + 1) // 2
    return min(1.0, 2 * float(stats.betabinom.cdf(tail_count, len(costs), median_rank, median_rank)))


def apply_holm_correction(p_values: Sequence[float]) -> np.ndarray:
    """Return Holm's step-down correction of a family of `p_values`, in their original order."""
    uncorrected = np.asarray(p_values, dtype=np.float64)
    order = np.argsort(uncorrected)
    corrected = np.empty_like(uncorrected)
    corrected[order] = np.maximum.accumulate(uncorrected[order] * np.arange(len(uncorrected), 0, -1))
    return np.minimum(corrected, 1)


def compute_geometric_mean(values: np.ndarray) -> np.ndarray:
    """Return the geometric mean over the first axis, after raising `values` to at least `MIN_ERROR`."""
    return np.exp(np.log(np.maximum(values, MIN_ERROR)).mean(axis=0))


def subsample_indices(length: int, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced indices, from 0 to `length - 1` inclusive."""
    return np.linspace(0, length - 1, min(length, max_count)).round().astype(int)
