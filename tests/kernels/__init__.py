"""symmem.triton. Triton reads TRITON_INTERPRET at import, so only ranks import it."""

import pytest

pytest.register_assert_rewrite(f"{__name__}.suite")
