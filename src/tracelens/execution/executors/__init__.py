"""Executors run attempts: on the runner's event loop, in worker processes, or on a Ray cluster."""
