"""Peaks, holders and traces."""

__all__: list[str] = []
