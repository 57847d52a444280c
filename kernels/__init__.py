"""Kernels for each platform, and the passes that lower a program to them."""
