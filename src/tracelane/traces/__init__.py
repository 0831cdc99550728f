"""Spans and traces: OTLP decoding, redaction, search, usage reports and retention."""
