"""The NVSHMEM back end: finding its libraries, and starting it.

Nothing here loads a library or touches CUDA until a GPU is asked for.
"""
