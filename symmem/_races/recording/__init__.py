"""Turns what one rank does into events, for as long as a check is open."""
