"""symmem inside torch: the ``"symmem"`` process group, and the bridge that ``install`` loads."""
