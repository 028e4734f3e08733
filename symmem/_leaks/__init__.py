"""The leak checks, and the search for what holds the memory that they find."""
