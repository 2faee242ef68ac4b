"""A small process that speaks for a rank in which no thread can run.

The rank sends a byte at each tick. When those stop, it has been stopped by a signal, or a C call holds Python's lock.
This file runs as a script, and imports little, so that it starts within milliseconds.
"""

import os
import select
import signal
import sys
import time

EVENT_BYTES = 32
#: It makes a process write its stacks to a file. A process that knows nothing of that ignores it.
DUMP = signal.SIGURG
#: The exit status after `abort`. It is that of the `timeout` command.
ABORTED = 124


def threads_of(process: int, path: str, seconds: float = 1.0) -> list[list[str]]:
    """Return each thread's frames, with the innermost last. A process that does not answer has none."""
    try:
        with open(path, "rb") as file:
            file.seek(0, os.SEEK_END)
            os.kill(process, DUMP)
            dump, deadline = b"", time.monotonic() + seconds
            while time.monotonic() < deadline:
                time.sleep(0.05)
                more = file.read()
                if dump and not more:
                    break
                dump += more
    except OSError:
        return []
    threads = [block.splitlines() for block in dump.decode(errors="replace").split("\n\n")]
    return [[line for line in reversed(lines) if line.startswith("  File")] for lines in threads if lines]


def say(text: str) -> None:
    """Write without `print`, whose lock a stuck thread may hold."""
    data = f"\ncamshaft: {text}\n".encode(errors="replace")
    try:
        while data:
            data = data[os.write(2, data) :]
    except OSError:
        return


def _is_stopped(process: int) -> bool:
    try:
        with open(f"/proc/{process}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[0] in b"Tt"
    except OSError:
        with os.popen(f"ps -o stat= -p {process}") as state:
            return state.read().strip().startswith("T")


def _tell_of_the_lock(process: int, path: str, subject: str, place: str, seconds: float) -> None:
    # Any thread may hold the lock, apart from one that is waiting in the threading module.
    threads = [frames for frames in threads_of(process, path) if frames and 'threading.py"' not in frames[-1]]
    stacks = "".join("\nOne of its threads, most recent call last:\n" + "\n".join(frames) for frames in threads)
    text = f"{subject} has been silent for {seconds:.0f} s, since a C call holds Python's lock. {place}{stacks}"
    say(text)
    os.write(1, text.encode(errors="replace")[:60_000])  # for the bus, in case the call returns


def guard(process: int, events: int, path: str, subject: str, seconds: float, tick: float, kill_after: float) -> None:
    """Each byte from the rank says how many times `seconds` it may be silent."""
    stopped = locked = 0.0
    limit, has_spoken, last = float("inf"), False, time.monotonic()
    while os.getppid() == process:
        is_heard = select.select([0], [], [], tick)[0]
        now = time.monotonic()
        passed, last = min(now - last, 2 * tick), now  # the rest of a gap is a suspension of the whole job
        if is_heard:
            if not (beats := os.read(0, 4096)):
                return
            stopped, locked, limit, has_spoken = 0.0, 0.0, seconds * beats[-1], False
            continue
        # A rank that is stopped is never killed from here, since someone may mean to continue it.
        stopped, locked = (stopped + passed, locked) if _is_stopped(process) else (stopped, locked + passed)
        if not has_spoken and max(stopped, locked) >= limit:
            has_spoken, place = True, f"Its latest event is {os.pread(events, EVENT_BYTES, 0).decode().rstrip()}."
            if locked >= limit:
                _tell_of_the_lock(process, path, subject, place, locked)
            else:
                say(f"{subject} was stopped by a signal {stopped:.0f} s ago. {place}")
        if locked >= limit + kill_after and os.getppid() == process:
            say(f"{subject} is killed, since abort=True.")
            try:
                os.unlink(path)
            finally:
                os.kill(process, signal.SIGKILL)
            return


if __name__ == "__main__":
    os.set_blocking(1, False)
    guard(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], sys.argv[4], *map(float, sys.argv[5:]))
