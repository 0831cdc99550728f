"""The results file, and its aggregation from trials."""
