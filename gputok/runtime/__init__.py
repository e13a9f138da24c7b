"""Compiles kernels, caches them, and launches them on the CPU or on CUDA."""
