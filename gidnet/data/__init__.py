"""Labelled data for training and scoring: images and videos with masks, boxes or no targets."""
