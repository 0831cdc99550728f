"""Keeps the cyclic garbage collector from scanning the records of a large file."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """For a block that creates many long-lived objects and no cycles. They end up in the oldest generation."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # `unfreeze` would undo the caller's own `freeze`
            # Together these promote every object without scanning it.
            gc.freeze()
            gc.unfreeze()
        gc.enable()
