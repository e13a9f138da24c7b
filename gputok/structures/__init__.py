"""Read-only lookup structures: built with NumPy, read by kernels."""
