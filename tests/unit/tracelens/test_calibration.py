"""Agreement statistics between a grader and human scores."""

import pytest
from hypothesis import assume, given, settings, strategies as st
from scipy import stats

from support.factories import build_worksheet_rows
from tracelens.calibration import CalibrationAnalyzer

SCORES = st.sampled_from([0.0, 0.1, 0.2, 0.45, 0.5, 0.6, 0.8, 0.9, 1.0])


@settings(max_examples=100, derandomize=True, deadline=None)
@given(score_pairs=st.lists(st.tuples(SCORES, SCORES), min_size=5, max_size=30))
def test_analyze_worksheet_varying_scores_matches_scipy_correlations(score_pairs):
    grader_scores, human_scores = zip(*score_pairs, strict=True)
    assume(len(set(grader_scores)) > 1 and len(set(human_scores)) > 1)

    result = CalibrationAnalyzer().analyze_worksheet(build_worksheet_rows(grader_scores, human_scores))

    pearson = stats.pearsonr(grader_scores, human_scores)
    spearman = stats.spearmanr(grader_scores, human_scores)
    assert result.pearson_r == pytest.approx(pearson.statistic, abs=1e-9)
    assert result.pearson_interval == pytest.approx(tuple(pearson.confidence_interval()), abs=1e-6)
    assert result.spearman_rho == pytest.approx(spearman.statistic, abs=1e-9)
