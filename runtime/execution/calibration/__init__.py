"""Fits int4 weights to the inputs that a program gives them."""
