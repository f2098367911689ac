"""From frames to targets and tracks. Needs torch only to convert or run a checkpoint."""
