"""The drivers that run a pipeline's rules: one for the CPU and one for CUDA, behind `interface.Backend`."""
