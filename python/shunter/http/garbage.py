"""Settings of the garbage collector for a process that holds thousands of streams."""

import gc

# A full collection visits a hundred objects for each stream, and stops them all meanwhile. By default a burst
# of new streams sets one off whenever their number has grown by a quarter.
YOUNG_COLLECTIONS_PER_FULL = 100


def make_full_collections_rare() -> None:
    """Call it once the process has loaded what it keeps, which collections then skip."""
    gc.freeze()
    gc.set_threshold(*gc.get_threshold()[:2], YOUNG_COLLECTIONS_PER_FULL)
