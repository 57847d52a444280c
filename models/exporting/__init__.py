"""Traces a step, and writes its bundle."""
