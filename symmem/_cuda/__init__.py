"""The NVSHMEM back end: finding its libraries, starting it, and its collectives.

Nothing here loads a library or touches CUDA until a GPU is asked for.
"""
