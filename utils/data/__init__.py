"""Data preparation, the crop cache, and the batches and augmentations of training."""
