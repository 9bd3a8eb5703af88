"""The simplest number that a fitted constant cannot be told from."""

import functools
import math
from typing import Any

import numpy as np

from regrew.fex.operators import sympy

_MOST_ERRORS = 3.5  # standard errors from the fitted value
_MOST_HEIGHT = 1000  # numerator times denominator
_DECIMAL = 2.5  # what a decimal costs beyond its digits


def simple(value: float, error: float, doubt: float = 2) -> Any:
    """Returns an integer, a simple fraction, or such a multiple of a power of π, or its root; or else None.

    Each costs the logarithm of how many numbers are simpler, and more for its distance. It must cost less than
    writing the value out to the digits that its standard `error` leaves. An irrational one costs `doubt` more.
    """
    logs, costs, forms = _table()
    if not value or not error < math.inf:
        return None
    with np.errstate(all="ignore"):
        distances = np.abs(np.exp(logs) - abs(value)) / error
    totals = np.where(distances <= _MOST_ERRORS, costs + doubt * _is_irrational(forms) + distances**2 / 2, np.inf)
    if not totals.min() < math.log(abs(value) / error + 1) + 1:
        return None
    for digits in (1, 2, 3):  # 2.7 is plainer than 27/10
        short = f"{abs(value):.{digits - 1}e}"
        cost = math.log(int(short.split("e")[0].replace(".", ""))) + _DECIMAL
        if cost + ((float(short) - abs(value)) / error) ** 2 / 2 < totals.min() and not float(short).is_integer():
            return None
    numerator, denominator, power, root = forms[totals.argmin()].tolist()
    magnitude = (sympy().Rational(numerator, denominator) * sympy().pi ** power) ** sympy().Rational(1, root)
    return magnitude if value > 0 else -magnitude


def simple_exponent(value: float, error: float) -> Any:
    """Laws seldom have an irrational exponent, so one takes more evidence."""
    return simple(value, error, doubt=4)


def _is_irrational(forms: np.ndarray) -> np.ndarray:
    return (forms[:, 2] != 0) | (forms[:, 3] != 1)


@functools.lru_cache(maxsize=1024)
def complexity(value: float) -> float:
    """Returns the cost of a number that `simple` gave, or infinity for any other."""
    logs, costs, _ = _table()
    return float(costs[np.abs(logs - math.log(abs(value))) < 1e-12].min(initial=math.inf))


def decimal(value: float, error: float) -> Any:
    """Returns the value without the digits that mean nothing, as a SymPy number."""
    shorter = (float(f"{value:.{digits}e}") for digits in range(1, 15))
    return sympy().Float(next((short for short in shorter if abs(short - value) <= error / 3), value))


@functools.cache
def _table() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the logarithm, the cost and the parts of each number (p / q · πᵏ) ** (1 / root)."""
    fractions = [
        (p, q)
        for p in range(1, _MOST_HEIGHT + 1)
        for q in range(1, _MOST_HEIGHT // p + 1)
        if math.gcd(p, q) == 1 and (min(p, q) <= 4 or max(p, q) <= 16)
    ]
    kinds = {(0, 1): 0, (1, 1): 2.5, (-1, 1): 3, (2, 1): 4.5, (-2, 1): 4.5, (0, 2): 4.5, (1, 2): 5, (-1, 2): 5}
    forms = np.array([(*fraction, *kind) for kind in kinds for fraction in fractions])
    p, q, power, root = forms.T
    costs = np.log(p * q) + np.log(np.minimum(p, q)) + np.repeat(list(kinds.values()), len(fractions))
    return (np.log(p / q) + power * np.log(np.pi)) / root, costs, forms
