from _symmem_launch import emulate
from _symmem_launch.emulate import configure, run

__all__ = ["configure", "run"]
__doc__ = emulate.__doc__
