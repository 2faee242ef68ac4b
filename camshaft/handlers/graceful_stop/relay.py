"""A small process that sees a rank's signals, even while a C call in the rank holds Python's lock.

It reads one byte for each signal, and passes the byte on with a mark that says whether the sender
insists. It runs as a script, and imports little, so that it starts within milliseconds.
"""

import os
import select
import sys
import time

#: Bytes from the rank that are no signal: its Python still runs; its run has ended.
ALIVE, QUIT = 0, 255
#: A signal that follows the first this closely is a launcher's copy of it.
COPY_SECONDS = 0.75
SILENT_SECONDS = 8.0

_SIGKILL = 9
_KILLED = b"camshaft: A C call holds Python's lock and does not return, so the process is killed.\n"


def relay(rank: int, insistent: bytes, never_copied: bytes) -> None:
    """Kill the process `rank` if it stays silent after the second of the `insistent` signals."""
    first: float | None = None
    deadline: float | None = None
    while os.getppid() == rank:
        if not select.select([0], [], [], 1.0)[0]:
            if deadline is not None and time.monotonic() > deadline and os.getppid() == rank:
                try:
                    os.write(2, _KILLED)
                finally:
                    os.kill(rank, _SIGKILL)
                return
            continue
        (number,), now = os.read(0, 1) or [QUIT], time.monotonic()
        if number == QUIT:
            return
        insists = number in insistent and first is not None and (number in never_copied or now - first > COPY_SECONDS)
        if number in insistent and first is None:
            first = now
        if number == ALIVE or (insists and deadline is None):
            deadline = now + SILENT_SECONDS
        if number != ALIVE:
            os.write(1, bytes([number, insists]))


if __name__ == "__main__":
    relay(int(sys.argv[1]), bytes.fromhex(sys.argv[2]), bytes.fromhex(sys.argv[3]))
