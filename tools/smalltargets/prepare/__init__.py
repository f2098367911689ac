"""Turning published data sets into directories that are ready to train on."""
