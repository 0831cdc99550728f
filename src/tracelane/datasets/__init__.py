"""Datasets of cases for prompt evals, and their immutable snapshots."""
