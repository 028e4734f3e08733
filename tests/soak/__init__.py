"""Long seeded runs. `python -m tests.soak` runs them in full, and test_short.py briefly."""

import pytest

pytest.register_assert_rewrite("tests.soak.operations", "tests.soak.faults", "tests.soak.arguments")
