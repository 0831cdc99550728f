"""The hash chain, its signed batches and their verification, with no database or network access."""
