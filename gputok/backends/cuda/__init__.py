"""The CUDA back end: each stage is a launch in which neighbouring threads take neighbouring bytes."""
