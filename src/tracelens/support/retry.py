"""The retry policy of every retry loop: how many retries, and the backoff before each."""

import math
import random
from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class RetryPolicy:
    """Exponential backoff. The caller decides which errors are retryable, and does the waiting."""

    max_retries: int
    base_delay_seconds: float
    backoff_factor: float = 2.0
    max_delay_seconds: float = math.inf
    jitter: float = 0.0
    """Each backoff grows by a random fraction from 0 to `jitter`, so that concurrent callers do not retry together."""
    max_retry_after_seconds: float = 0.0
    """A server's Retry-After is honored up to this value or `max_delay_seconds`, whichever is greater."""

    def compute_delay(self, retry_count: int, retry_after_seconds: float = 0.0) -> float | None:
        """Return the seconds to wait after `retry_count` earlier retries, or None if no further retry is allowed."""
        if retry_count >= self.max_retries:
            return None
        if retry_after_seconds > max(self.max_delay_seconds, self.max_retry_after_seconds):
            return None
        return max(self._compute_backoff(retry_count), retry_after_seconds)

    def _compute_backoff(self, retry_count: int) -> float:
        try:
            backoff = self.base_delay_seconds * self.backoff_factor**retry_count
        except OverflowError:
            backoff = math.inf if self.base_delay_seconds else 0.0
        if self.jitter:  # otherwise leave the global random state alone, as an agent may have seeded it
            backoff *= random.uniform(1, 1 + self.jitter)
        return min(backoff, self.max_delay_seconds)
