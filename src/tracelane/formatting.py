"""Formatting of costs, timestamps and eval findings, shared by the commands and the console."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any


def format_usd(amount: float | None) -> str:
    """Format `amount` to the cent, or with up to six decimals if it is below one dollar."""
    if amount is None:
        return "unknown"
    if amount >= 1:
        return f"${amount:,.2f}"
    return f"${amount:.6f}".rstrip("0").rstrip(".")


def format_utc_time(timestamp_ms: float) -> str:
    return f"{datetime.fromtimestamp(timestamp_ms / 1000, UTC):%Y-%m-%d %H:%M:%S}"


def describe_drop_status(drop: Mapping[str, Any]) -> str:
    """Return what the gate found for one of the `drops` of an eval run's comparison."""
    if not drop["blocking"]:
        return "not confirmed"
    return "blocks" if drop.get("established", True) else "part of a wider regression"
