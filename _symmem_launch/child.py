"""Runs a command as if it had taken this process's place."""

import contextlib
import signal
import subprocess
from collections.abc import Mapping, Sequence

_OF_KEYS = {signal.SIGINT, signal.SIGQUIT}
_PASSED_ON = {*_OF_KEYS, signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}


def run(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Passes signals on until the command ends, and returns its status as a shell would."""
    # A signal that is ignored, as under nohup, stays ignored in the command.
    signals = {number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN}
    pending: list[int] = []
    with contextlib.ExitStack() as restore:
        for number in signals:  # These handlers get what comes while this thread is not waiting.
            usual = signal.signal(number, lambda received, _: pending.append(received))
            restore.callback(signal.signal, number, usual)
        process = subprocess.Popen(command, env=environment, close_fds=False)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        restore.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        while (status := process.poll()) is None:
            came = signal.sigtimedwait(signals, 0.05)
            # A terminal sends Ctrl-C to the command too, and a second one would end its clean-up.
            if came and not (came.si_signo in _OF_KEYS and came.si_pid == 0):
                pending.append(came.si_signo)
            while pending:
                process.send_signal(pending.pop(0))
    return status if status >= 0 else 128 - status
