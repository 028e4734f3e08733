"""The last step of importing symmem, in a process under the pytest plugin or ``symmem emulate``."""

from .testing import _supervised


def obey_supervisors() -> None:
    _supervised.attach()
