"""Converts a promptfoo config to a config file and an eval set."""
