"""Flax NNX models, and the export of a checkpoint to a bundle."""
