"""The driver's end of each worker's stream, and the sets of them that instructions go to."""

import socket
from collections.abc import Sequence

from xla_orch.protocol import _wire
from xla_orch.protocol._instructions import Fault


class Link:
    """One rank's connection."""

    def __init__(self, rank: int, connection: socket.socket, gang: int) -> None:
        self.rank = rank
        self.box: list[_wire.Buffer] = []  # frames that the socket has yet to take
        self.owed: list[int] = []  # frees that wait for a message to this rank
        self.unreported: list[Fault] = []  # failures that wait for a fetch from this rank
        self.connect(connection, gang)

    def connect(self, connection: socket.socket, gang: int) -> None:
        """Starts with a worker that has been sent nothing."""
        connection.setblocking(False)
        self.socket = connection
        self.receiver = _wire.Receiver(connection, gang)
        self.box.clear()
        self.stalled = False  # the socket took less than it was offered
        self.spent = 0  # the cost of all frames so far
        self.limit = _wire.WINDOW  # what the worker's credit covers
        self.trial = 0  # the program that would be to blame if this rank died now
        self._sent: list[int] = []  # bytes that left, and are still at the start of the box

    def flush(self) -> None:
        """Offers the box to the socket, without waiting.

        An interrupt must neither lose bytes nor repeat them. Python raises one only at a call or
        a loop, so the count is recorded within the sending call, and settled without a call.
        """
        box, sent = self.box, self._sent
        try:
            while box:
                if not sent:
                    sent.extend(map(self.socket.sendmsg, (box[:512],)))
                left, done, rest = sent[0], 0, []
                for piece in box:
                    if left < len(piece):
                        rest = [memoryview(piece)[left:]]
                        done += 1
                        break
                    left -= len(piece)
                    done += 1
                box[:done] = rest
                del sent[0]
            self.stalled = False
        except BlockingIOError:
            self.stalled = True
        except OSError:
            box.clear()  # the reader finds the connection closed, and reports it


class Group:
    """The ranks of a mesh or of a fetch, in rising order."""

    def __init__(self, links: Sequence[Link]) -> None:
        self.links = links
        self.ranks = tuple(link.rank for link in links)
        self.boxes = [link.box for link in links]
        self.freed: list[int] = []  # appended to by finalizers, which take no lock
        self.overlapping: list[Group] = []

    def frees(self) -> list[int]:
        """The ids that the next message to this group carries. See `settle`."""
        if not self.overlapping:
            return self.freed[:]
        for group in (self, *self.overlapping):
            if count := len(group.freed):
                for link in group.links:
                    link.owed += group.freed[:count]
                del group.freed[:count]
        owed = [link.owed for link in self.links if link.owed]
        return list(set().union(*owed)) if owed else []

    def settle(self, count: int) -> None:
        """Forgets `frees` once they are on their way. To send them twice would do no harm."""
        if self.overlapping:
            for link in self.links:
                link.owed.clear()
        else:
            del self.freed[:count]
