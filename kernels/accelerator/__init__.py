"""Pallas kernels for GPUs and TPUs, and the passes that lower a program to them."""
