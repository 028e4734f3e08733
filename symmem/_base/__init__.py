"""The lowest layer: the extension, errors, settings, dtypes, devices, and what is asked of torch.

Other modules take ``_C`` from here, so they never see it before it has been set up.
"""

from .extension import _C

__all__ = ["_C"]
