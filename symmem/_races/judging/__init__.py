"""Finds the races in the ranks' events. Nothing here knows torch."""
