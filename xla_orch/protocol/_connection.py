"""A socket that never blocks its user: frames wait in a box until it takes them."""

import socket

from xla_orch.protocol import _wire


class Connection:
    def __init__(self, connected: socket.socket, gang: int) -> None:
        connected.setblocking(False)
        self.socket = connected
        self.receiver = _wire.Receiver(connected, gang)
        self.box: list[_wire.Buffer] = []
        self.stalled = False  # the socket took less than it was offered
        self._sent: list[int] = []  # bytes that left, and are still at the start of the box

    def flush(self) -> None:
        """Offers the box to the socket.

        An interrupt must neither lose bytes nor repeat them. Python raises one only at a call or
        a loop, so the count is recorded within the sending call, and settled without a call.
        """
        box, sent = self.box, self._sent
        try:
            while box:
                offered = box[:512]
                if not sent:
                    sent.extend(map(self.socket.sendmsg, (offered,)))
                done, rest = len(offered), []
                left = sum(map(len, offered)) - sent[0]
                while left:  # back to the piece at which the socket stopped
                    done -= 1
                    if left <= len(offered[done]):
                        rest, done = [memoryview(offered[done])[-left:]], done + 1
                        break
                    left -= len(offered[done])
                box[:done] = rest
                del sent[0]
            self.stalled = False
        except BlockingIOError:
            self.stalled = True
        except OSError as error:
            if error.errno is None:
                raise  # from a signal handler, and not from the socket
            box.clear()  # the reader finds the connection closed, and reports it
