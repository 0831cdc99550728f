import gc

import pytest

from tracelens.support.garbage_collection import pause_garbage_collection


def test_pause_block_raises_collection_resumes():
    with pytest.raises(KeyError), pause_garbage_collection():
        assert not gc.isenabled()
        raise KeyError

    assert gc.isenabled()


def test_pause_nested_block_ends_collection_stays_disabled():
    with pause_garbage_collection():
        with pause_garbage_collection():
            pass
        assert not gc.isenabled()


def test_pause_caller_froze_objects_they_stay_frozen():
    gc.freeze()
    try:
        with pause_garbage_collection():
            pass
        assert gc.get_freeze_count() > 0
    finally:
        gc.unfreeze()
