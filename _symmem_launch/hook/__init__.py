"""This folder leads ``PYTHONPATH`` under a supervisor, so it must hold nothing but the hook."""
