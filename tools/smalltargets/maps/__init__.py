"""Detections on the ground: their sizes, their repeats in overlapping scenes, zones and map files."""
