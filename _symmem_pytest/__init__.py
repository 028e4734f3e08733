"""The pytest plugin. It lives outside the package, since importing symmem imports torch."""
