"""C++ kernels for the CPU, and the passes that lower a program to them."""
