"""The loader of csrc/bridge."""

__all__: list[str] = []
