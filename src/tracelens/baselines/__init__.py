"""Baselines: their records, their file, and their promotion."""
