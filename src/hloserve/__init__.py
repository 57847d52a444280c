"""hloserve serves a language model from its compiled program."""

__version__ = "0.1.0"
