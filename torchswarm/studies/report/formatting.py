"""How a report writes numbers and lists as text."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import pandas as pd

DEFAULT_DIGITS = 4  # significant digits, which suffice for the three decimals of the papers' tables
MAX_DIGITS = 12  # float64 has about 16, of which sums and means in a different order change the last few
_INTEGER_RANGE = (1e3, 1e6)  # magnitudes that are easier to read as integers than with an exponent


def round_for_comparison(value: float) -> float:
    """Round `value` to `MAX_DIGITS`, so that values tie exactly if no format can distinguish them."""
    return float(f"{value:.{MAX_DIGITS}g}")


def format_value(value: object, digits: int = DEFAULT_DIGITS) -> str:
    """Return `value` as text: a float with at least `digits` significant digits, a missing value as ""."""
    if value is None or value is pd.NA:
        return ""
    if not isinstance(value, float):
        return str(value)
    if math.isnan(value):
        return ""
    if _INTEGER_RANGE[0] <= abs(value) < _INTEGER_RANGE[1] and abs(value) >= 10 ** (digits - 1):
        return f"{value:.0f}"
    return f"{value + 0.0:.{digits}g}"  # adding 0.0 turns -0.0 into 0.0


def format_distinctly(values: Iterable[object], min_digits: int = DEFAULT_DIGITS) -> list[str]:
    """Format `values`, adding digits to those floats that differ but would otherwise have the same text."""
    values = list(values)
    numbers = [value for value in values if isinstance(value, float) and math.isfinite(value)]
    rounded = {number: round_for_comparison(number) for number in numbers}
    digits = dict.fromkeys(rounded.values(), min_digits)
    while True:
        texts = {number: format_value(number, digits[number]) for number in digits}
        text_counts = Counter(texts.values())
        ambiguous = [number for number, text in texts.items() if text_counts[text] > 1]
        if not ambiguous:
            break
        for number in ambiguous:
            digits[number] += 1
    return [
        texts[rounded[value]] if isinstance(value, float) and value in rounded else format_value(value)
        for value in values
    ]


def join_words(words: Sequence[str]) -> str:
    """Return "a", "a and b" or "a, b and c"."""
    if len(words) < 2:
        return "".join(words)
    return f"{', '.join(words[:-1])} and {words[-1]}"
