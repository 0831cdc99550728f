"""The paired comparison of two saved runs."""
