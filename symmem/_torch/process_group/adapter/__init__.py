"""Puts the engine under torch without a compiler. torch's dispatcher does not see its calls."""

from .classes import create

__all__ = ["create"]
