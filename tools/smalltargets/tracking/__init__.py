"""Linking detections over time, against the motion of the camera."""
