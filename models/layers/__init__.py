"""The Flax modules and settings that architectures share."""
