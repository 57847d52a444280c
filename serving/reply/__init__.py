"""From the engine's outputs to what a caller reads."""
