"""Utilities with no knowledge of evaluations: files, parsing, formatting, redaction, retries and timeouts."""
