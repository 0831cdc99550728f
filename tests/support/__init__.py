"""Fixtures and helpers that the test modules share."""
