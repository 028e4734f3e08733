"""Runs kernels on CPU ranks, over Triton's interpreter."""
