"""Sets a group up: its ranks meet through torch's store, and those on one host share memory."""
