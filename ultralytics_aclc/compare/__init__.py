"""Trains several models with one recipe and tabulates them: `python -m ultralytics_aclc.compare`."""

import os

# Ultralytics reads this on import, here and in DDP workers. Without it, every training run sends analytics events.
os.environ.setdefault("YOLO_OFFLINE", "true")
