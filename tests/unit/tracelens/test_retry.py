import random

import pytest

from tracelens.support.retry import RetryPolicy


def test_delay_successive_retries_grows_to_maximum_then_stops():
    policy = RetryPolicy(max_retries=5, base_delay_seconds=1, backoff_factor=3, max_delay_seconds=20)
    assert [policy.compute_delay(retry_count) for retry_count in range(6)] == [1, 3, 9, 20, 20, None]


def test_delay_zero_retries_allows_none():
    assert RetryPolicy(max_retries=0, base_delay_seconds=1).compute_delay(0) is None


@pytest.mark.parametrize(("retry_after_seconds", "expected"), [(0.5, 1), (7, 7), (60, 60), (61, None)])
def test_delay_retry_after_is_honored_up_to_limit(retry_after_seconds, expected):
    policy = RetryPolicy(max_retries=1, base_delay_seconds=1, max_delay_seconds=5, max_retry_after_seconds=60)
    assert policy.compute_delay(0, retry_after_seconds) == expected


@pytest.mark.parametrize(("base_delay_seconds", "expected"), [(1, 60), (0, 0)])
def test_delay_exponent_overflows_stays_finite(base_delay_seconds, expected):
    policy = RetryPolicy(max_retries=10_000, base_delay_seconds=base_delay_seconds, max_delay_seconds=60)
    assert policy.compute_delay(5000) == expected


def test_delay_with_jitter_varies_within_bounds():
    policy = RetryPolicy(max_retries=3, base_delay_seconds=0.1, jitter=1)
    delays = {policy.compute_delay(2) for _ in range(50)}
    assert len(delays) > 1
    assert all(0.4 <= delay <= 0.8 for delay in delays)


def test_delay_without_jitter_preserves_random_state():
    state = random.getstate()
    RetryPolicy(max_retries=1, base_delay_seconds=1).compute_delay(0)
    assert random.getstate() == state
