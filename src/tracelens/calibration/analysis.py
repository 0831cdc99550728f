"""Compares a grader's scores with a human reviewer's."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self

from pydantic import Field

from tracelens.calibration.worksheet import ReviewItem, parse_review_item
from tracelens.core.outcome import Outcome
from tracelens.core.record import Record
from tracelens.statistics.agreement import (
    compute_cohens_kappa,
    compute_correlation_interval,
    compute_pearson_r,
    compute_spearman_rho,
    is_constant,
)
from tracelens.statistics.descriptive import FLOAT_TOLERANCE, compute_non_null_mean
from tracelens.support.errors import InputError
from tracelens.support.formatting import format_count

_MIN_PAIR_COUNT = 5
_MAX_REPORTED_DISAGREEMENTS = 5

CalibrationStatus = Literal["calibrated", "not_calibrated", "cannot_tell"]


class HumanAnnotation(Record):
    task_id: str
    human_score: float = Field(ge=0, le=1)
    human_passed: bool | None = None
    notes: str | None = None


class AnnotationSet(Record):
    annotations: list[HumanAnnotation] = Field(default_factory=list)

    @classmethod
    def from_json_list(cls, rows: Iterable[Mapping[str, Any]]) -> Self:
        """Return the annotations in the worksheet `rows` that have a `human_score`."""
        field_names = set(HumanAnnotation.model_fields)
        scored_items = [item for item in _parse_rows(rows) if item.human_score is not None]
        return cls(annotations=[HumanAnnotation(**item.model_dump(include=field_names)) for item in scored_items])


class CalibrationPair(Record):
    task_id: str
    trial_id: str | None
    grader_score: float
    grader_passed: bool | None
    human_score: float
    human_passed: bool | None
    score_delta: float
    pass_agree: bool | None
    notes: str | None


class CalibrationResult(Record):
    status: CalibrationStatus
    reason: str | None
    is_calibrated: bool
    threshold: float
    sample_count: int
    skipped_rows: int
    pearson_r: float | None
    pearson_interval: tuple[float, float] | None
    spearman_rho: float | None
    pass_fail_agreement: float | None
    cohens_kappa: float | None
    mean_score_delta: float | None
    grader_bias: float | None
    mae: float | None
    worst_disagreements: list[CalibrationPair]
    pairs: list[CalibrationPair]

    @property
    def exit_code(self) -> int:
        return {"calibrated": 0, "not_calibrated": 1, "cannot_tell": 2}[self.status]


class CalibrationAnalyzer:
    """A grader is calibrated if Pearson's r between its scores and the reviewer's is at least `threshold`."""

    def __init__(self, threshold: float = 0.7) -> None:
        if not -1 <= threshold <= 1:
            raise InputError(f"`threshold` must be a correlation from -1 to 1, like 0.7, got {threshold:g}.")
        self.threshold = threshold

    def analyze(self, grader_outcomes: Mapping[str, Outcome], annotations: AnnotationSet) -> CalibrationResult:
        """Compare `annotations` with `grader_outcomes`, which is keyed by task id."""
        items = _parse_rows(dict(annotation) for annotation in annotations.annotations)
        return self.analyze_worksheet(apply_grader_outcomes(items, grader_outcomes))

    def analyze_worksheet(self, rows: Iterable[Mapping[str, Any] | ReviewItem]) -> CalibrationResult:
        """Compare the two scores in each of `rows`, skipping the rows that lack either."""
        items = _parse_rows(rows)
        pairs = [pair for pair in map(_build_pair, items) if pair]
        grader_scores = [pair.grader_score for pair in pairs]
        human_scores = [pair.human_score for pair in pairs]
        pass_fail_pairs = [pair for pair in pairs if pair.pass_agree is not None]
        pearson_r = compute_pearson_r(grader_scores, human_scores)
        bias = compute_non_null_mean(pair.score_delta for pair in pairs)

        inconclusive_reason = _find_inconclusive_reason(grader_scores, human_scores)
        status: CalibrationStatus
        if inconclusive_reason or pearson_r is None:
            status = "cannot_tell"
        elif pearson_r >= self.threshold - FLOAT_TOLERANCE:
            status = "calibrated"
        else:
            status = "not_calibrated"

        return CalibrationResult(
            status=status,
            reason=inconclusive_reason,
            is_calibrated=status == "calibrated",
            threshold=self.threshold,
            sample_count=len(pairs),
            skipped_rows=len(items) - len(pairs),
            pearson_r=pearson_r,
            pearson_interval=None if pearson_r is None else compute_correlation_interval(pearson_r, len(pairs)),
            spearman_rho=compute_spearman_rho(grader_scores, human_scores),
            pass_fail_agreement=compute_non_null_mean(pair.pass_agree for pair in pass_fail_pairs),
            cohens_kappa=compute_cohens_kappa(
                [bool(pair.grader_passed) for pair in pass_fail_pairs],
                [bool(pair.human_passed) for pair in pass_fail_pairs],
            ),
            mean_score_delta=bias,
            grader_bias=bias,
            mae=compute_non_null_mean(abs(pair.score_delta) for pair in pairs),
            worst_disagreements=_find_largest_disagreements(pairs),
            pairs=pairs,
        )


def apply_grader_outcomes(items: Iterable[ReviewItem], outcomes: Mapping[str, Outcome]) -> list[ReviewItem]:
    """Return copies of `items` with the grader's fields from `outcomes`, which is keyed by task id."""
    updated_items = []
    for item in items:
        outcome = outcomes.get(item.task_id)
        grader_fields: dict[str, Any] = {"grader_score": None}
        if outcome and not outcome.grader_error:
            grader_fields = {"grader_score": outcome.score, "grader_passed": outcome.passed}
        updated_items.append(item.model_copy(update=grader_fields))
    return updated_items


def _parse_rows(rows: Iterable[Mapping[str, Any] | ReviewItem]) -> list[ReviewItem]:
    return [parse_review_item(row, f"Row {row_number}") for row_number, row in enumerate(rows, 1)]


def _build_pair(item: ReviewItem) -> CalibrationPair | None:
    if item.human_score is None or item.grader_score is None:
        return None
    has_both_verdicts = item.grader_passed is not None and item.human_passed is not None
    return CalibrationPair(
        task_id=item.task_id,
        trial_id=item.trial_id,
        grader_score=item.grader_score,
        grader_passed=item.grader_passed,
        human_score=item.human_score,
        human_passed=item.human_passed,
        score_delta=item.grader_score - item.human_score,
        pass_agree=item.grader_passed == item.human_passed if has_both_verdicts else None,
        notes=item.notes,
    )


def _find_inconclusive_reason(grader_scores: Sequence[float], human_scores: Sequence[float]) -> str | None:
    pair_count = len(human_scores)
    if pair_count < _MIN_PAIR_COUNT:
        return f"only {format_count(pair_count, 'row')} with both scores; at least {_MIN_PAIR_COUNT} are needed"
    for rater, scores in (("human", human_scores), ("grader's", grader_scores)):
        if is_constant(scores):
            return f"the {rater} scores never vary, so there is no correlation to measure"
    return None


def _find_largest_disagreements(pairs: Sequence[CalibrationPair]) -> list[CalibrationPair]:
    disagreements = [pair for pair in pairs if abs(pair.score_delta) > FLOAT_TOLERANCE or pair.pass_agree is False]
    disagreements.sort(key=lambda pair: -abs(pair.score_delta))
    return disagreements[:_MAX_REPORTED_DISAGREEMENTS]
