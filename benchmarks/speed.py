"""The manual's speed table: each headline feature beside its best peer."""

import os
from importlib import import_module

os.environ.update(YOLO_VERBOSE="false", YOLO_OFFLINE="true")

from everything import SPEED_PARTS
from timing import run_comparisons

if __name__ == "__main__":
    run_comparisons(__doc__, *(import_module(name).compare for name in SPEED_PARTS))
