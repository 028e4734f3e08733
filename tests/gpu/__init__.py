"""The suites of tests/contract and tests/nvshmem, on real GPUs. `make test-gpu` runs them."""
