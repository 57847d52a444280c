"""Flax NNX, which the models are written in."""

from flax import nnx

__all__ = ["nnx"]
