"""Forked children that do as they are told."""

import multiprocessing
import os
import signal
import traceback


class Child:
    """A fork of this process. ``ask(function, *arguments)`` runs ``function(state, *arguments)``
    there, on the child's own copy of ``state``. Both must be of a kind that ``pickle`` takes.
    """

    def __init__(self, state):
        self._connection, theirs = multiprocessing.Pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                self._connection.close()
                while True:
                    _answer(theirs, state)
            finally:
                os._exit(0)
        theirs.close()

    def ask(self, function, *arguments):
        self._connection.send((function, arguments))
        assert self._connection.poll(60), "the child did not answer"
        succeeded, answer = self._connection.recv()
        assert succeeded, answer
        return answer

    def execute(self):
        """The child becomes another program, which goes on running."""
        self._connection.send((_execute, ()))
        self._connection.poll(60)  # The connection closes at exec, after the mappings have gone.

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)
        self._connection.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def _answer(connection, state):
    function, arguments = connection.recv()
    try:
        connection.send((True, function(state, *arguments)))
    except Exception:
        connection.send((False, traceback.format_exc()))


def _execute(_):
    os.execlp("sleep", "sleep", "600")
