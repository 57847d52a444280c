"""Guesses tokens, for a step to check."""
