"""Infrared metrics, their images and the Top-Hat baseline."""
