import sys


def here(offset=0):
    """The caller's site, as symmem writes it."""
    frame = sys._getframe(1)
    return f"{frame.f_code.co_filename}:{frame.f_lineno + offset}"
