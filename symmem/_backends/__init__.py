"""Starts the back ends: ``host`` for the CPU, and ``nvshmem`` for CUDA."""
