"""Evals of prompt versions: the gateway plans and supervises a run, and a worker process grades it."""
