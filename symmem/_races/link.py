"""A connection between a rank and the judge."""

import marshal
import socket
import struct
from typing import Any

_LENGTH = struct.Struct("<Q")
_CHUNK = 1 << 16


class JudgeLink:
    """Carries whole messages of plain data. Both methods raise ``OSError`` if it is broken."""

    def __init__(self, connection: socket.socket, timeout: float) -> None:
        connection.settimeout(min(timeout, 2e6))
        self.socket = connection
        self._received = bytearray()

    def send(self, message: Any) -> None:
        data = marshal.dumps(message)
        self.socket.sendall(_LENGTH.pack(len(data)) + data, socket.MSG_NOSIGNAL)

    def receive(self) -> list[Any]:
        """Waits for some bytes, and returns the messages that they complete."""
        if not (more := self.socket.recv(_CHUNK)):
            raise ConnectionResetError("the connection was closed")
        self._received += more
        messages = []
        while len(self._received) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._received)[0]
            if len(self._received) < end:
                break
            messages.append(marshal.loads(self._received[_LENGTH.size : end]))
            del self._received[:end]
        return messages
