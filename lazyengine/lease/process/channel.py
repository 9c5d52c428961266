"""One end of a line between two processes, for plain data. Sending never blocks."""

from __future__ import annotations

import contextlib
import queue
import select
import socket
import threading
from typing import Any

from lazyengine.worker.protocol import FRAME_BYTES, Reassembler, split


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Sockets that keep frames whole, so that a sender who dies or freezes leaves nobody in mid-read."""
    ends = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    for end in ends:
        end.setblocking(True)  # whatever socket.setdefaulttimeout() says
    return ends


class Channel:
    """Any thread or finaliser may send. One thread receives, and closes."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self._reassembler = Reassembler()
        self._readable = select.poll()
        self._readable.register(end, select.POLLIN)
        self._unsent: queue.SimpleQueue[list[bytes] | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="lazyengine-channel", daemon=True)
        self._writer.start()

    def send(self, item: object) -> None:
        """What is sent to a process that has gone is dropped."""
        self._unsent.put(split(item))

    def receive(self, timeout: float) -> Any:
        """The next item, or None if nothing came for that long. Raises ``EOFError``."""
        while self._readable.poll(1000 * timeout):
            frame = b""
            with contextlib.suppress(ConnectionError):
                frame = self._socket.recv(FRAME_BYTES + 1)
            if not frame:
                raise EOFError
            if (item := self._reassembler.add(frame)) is not None:
                return item
        return None

    def close(self) -> None:
        self._unsent.put(None)
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._writer.join()
        self._socket.close()

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while (frames := self._unsent.get()) is not None:
                for frame in frames:
                    self._socket.send(frame, socket.MSG_NOSIGNAL)
