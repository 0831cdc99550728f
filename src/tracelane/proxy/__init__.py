"""Proxies one model call. Start at `handler.py`, which runs the other modules as stages."""
