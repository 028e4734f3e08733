"""Finds the memory: who holds it, which phase peaked, and what was kept too long."""

from .explanations import explain
from .phases import PeakMemory, report_peak_memory
from .recording import IdleBuffer, Trace, record
from .stacks import capture_stacks

__all__ = [
    "IdleBuffer",
    "PeakMemory",
    "Trace",
    "capture_stacks",
    "explain",
    "record",
    "report_peak_memory",
]
