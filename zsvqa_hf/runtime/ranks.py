"""This process's rank under `accelerate launch`, known without importing torch."""

import os


def is_main_process() -> bool:
    """Return whether this is the only process, or has rank 0 under `accelerate launch`."""
    return get_process_count() <= 1 or os.environ.get("RANK", "0") == "0"


def get_process_count() -> int:
    """Return the number of processes under `accelerate launch`, known without importing torch."""
    return int(os.environ.get("WORLD_SIZE") or 1)
