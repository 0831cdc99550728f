"""The model and the threshold that an eval run needs to authorize a promotion."""

from types import SimpleNamespace

import pytest

from tracelane.evals.model_pins import satisfies_model_pin
from tracelane.providers.config import GatewayConfig
from tracelane.providers.routing import Router
from tracelane.releases.policy import check_default_threshold

MINI = {"provider": "openai", "model": "gpt-4o-mini"}
LARGE = {"provider": "openai", "model": "gpt-4o"}
CONFIG = {
    "models": {"fast": MINI | {"fallbacks": ["smart"]}, "smart": LARGE, "mixed": [MINI, LARGE]},
    "aliases": {"quick": "fast"},
}


@pytest.mark.parametrize(
    ("model", "model_pin", "is_satisfied"),
    [
        (None, None, True),
        ("smart", None, True),
        ("mixed", "mixed", True),
        ("quick", "fast", True),
        ("fast", "quick", True),
        ("gpt-4o-mini", "fast", True),
        ("openai/gpt-4o-mini", "quick", True),
        ("fast", "gpt-4o-mini", True),
        (None, "fast", False),
        ("smart", "fast", False),
        ("gpt-4o", "fast", False),
        ("azure/gpt-4o-mini", "fast", False),
        ("fast", "mixed", False),
        ("mixed", "fast", False),
        ("unknown", "other", False),
    ],
)
def test_model_pin_is_satisfied_only_by_a_name_of_the_same_model(model, model_pin, is_satisfied):
    router = Router(GatewayConfig.model_validate(CONFIG))
    assert satisfies_model_pin(router, model, model_pin) is is_satisfied


def build_run(threshold, source="gateway", assertions=({"kind": "contains"},)):
    return SimpleNamespace(threshold=threshold, source=source, assertions=assertions, version_number=1)


BASELINE_ONLY_RUN = build_run(None, source="tracelens")
LENIENT_JUDGE_RUN = build_run(None, assertions=[{"kind": "llm_judge", "min_score": 0.1}])


@pytest.mark.parametrize(
    ("run", "authorizing_run", "expected_violation"),
    [
        (build_run(0), None, "above 0"),
        (build_run(0, source="tracelens"), BASELINE_ONLY_RUN, "above 0"),
        (build_run(0.79), build_run(0.8), "at least 0.8, but the run had 0.79"),
        (build_run(0.9), build_run(None), "at least 1,"),
        (BASELINE_ONLY_RUN, build_run(0.8), "the run had none"),
        (LENIENT_JUDGE_RUN, build_run(0.8), "the run had 0.1"),
    ],
)
def test_default_threshold_with_weaker_run_is_violated(run, authorizing_run, expected_violation):
    assert expected_violation in check_default_threshold(run, authorizing_run)


@pytest.mark.parametrize(
    ("run", "authorizing_run"),
    [
        (build_run(0.1), None),
        (build_run(0.1), build_run(0)),
        (build_run(0.8), build_run(0.8)),
        (build_run(None), build_run(1)),
        (BASELINE_ONLY_RUN, None),
        (BASELINE_ONLY_RUN, BASELINE_ONLY_RUN),
    ],
)
def test_default_threshold_with_equal_or_stricter_run_is_met(run, authorizing_run):
    assert check_default_threshold(run, authorizing_run) is None
