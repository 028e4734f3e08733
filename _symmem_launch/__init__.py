"""Reaches the Python processes under a parent, and brings back what their checks find.

The parent, which is pytest or ``symmem emulate``, is their *supervisor*. This package lives outside
symmem, since importing symmem imports torch, which a supervisor may never need.
"""
