"""The passes that lower a program to the CPU kernels."""
