"""Compiles a bundle, and runs its steps."""
