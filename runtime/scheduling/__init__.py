"""Decides what each step computes, with no JAX and no clock."""
