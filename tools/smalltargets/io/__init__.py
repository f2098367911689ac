"""Finding and reading images, rasters, video and masks, and writing results."""
