"""The suites of tests/backends, on real GPUs. `make test-gpu` runs them."""
