"""The division of the significance level among the tests that can block a run.

The statistics of one analysis share its permutations, so they need no shares of their own. Tests on different samples
do. The shares sum to `alpha`, which bounds the probability of any false positive (the Bonferroni inequality). That
requires every argument here to be known before the first trial. A test that cannot apply gets no share.
"""

from dataclasses import dataclass

_DRIFT_FRACTION = 0.2
_CONFIRMATION_FRACTION = 0.05
_INTERIM_FRACTION = 0.2
_RESERVE_FRACTION = 0.1
_FEW_ROUNDS_RESERVE_FRACTION = 0.4


@dataclass(frozen=True)
class AlphaShares:
    drift: float
    """For the test against the reference level."""
    confirmation: float
    """For the tasks that an adaptive run repeats beyond its number of runs."""
    interim: float
    """For the interim analysis of an adaptive run."""
    final: float
    """For the analysis of all rounds, which includes the screening of single tasks in an adaptive run."""


def divide_alpha(
    alpha: float, *, has_drift_test: bool = False, has_confirmation: bool = False, has_interim_analysis: bool = False
) -> AlphaShares:
    """Return the share of each test. The share of `drift` does not depend on which other tests apply."""
    drift = alpha * _DRIFT_FRACTION if has_drift_test else 0.0
    confirmation = alpha * _CONFIRMATION_FRACTION if has_confirmation else 0.0
    interim = alpha * _INTERIM_FRACTION if has_interim_analysis else 0.0
    return AlphaShares(drift, confirmation, interim, final=alpha - drift - confirmation - interim)


def compute_reserve_fraction(*, has_tie_test: bool, needs_margin: bool, has_few_rounds: bool) -> float:
    """Return the fraction of one analysis's share that its permutation test leaves unspent.

    The tests of `statistics/tied_permutations.py` spend it. It is also the margin for rounds that are only
    approximately exchangeable, which an adaptive run does not need: its analyses overlap, so their sum has one.
    With `has_few_rounds`, tasks are permuted independently, and dependence between them often goes undetected.
    """
    if has_few_rounds:
        return _FEW_ROUNDS_RESERVE_FRACTION
    return _RESERVE_FRACTION if has_tie_test or needs_margin else 0.0
