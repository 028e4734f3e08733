"""The state of symmem in this process. ``context.Context`` owns all of it."""
