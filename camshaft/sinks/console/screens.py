"""Where the lines go: a plain stream, a terminal or a notebook's cell."""

import html
import importlib
import multiprocessing
import os
import sys
from typing import Any, TextIO

from camshaft.common.notices import printable
from camshaft.sinks.console.text import WIDTH

_BAR_WIDTH = 16


class Plain:
    """A line for each report. With no stream, it writes to whatever standard output is at the time."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream

    @property
    def output(self) -> TextIO:
        return sys.stdout if self._stream is None else self._stream

    def width(self) -> int:
        return WIDTH

    def progress_width(self) -> int:
        return self.width()

    def show_progress(self, step: int, total: int | None, text: str) -> None:
        self.print(text)

    def print(self, text: str) -> None:
        print(self._safe(text), file=self.output, flush=True)

    def close(self) -> None:
        pass

    def _safe(self, text: str) -> str:
        encoding = getattr(self.output, "encoding", None) or "utf-8"
        return printable(text).encode(encoding, "backslashreplace").decode(encoding)


class Terminal(Plain):
    """A bar that stays below the other lines. It appears with the first report."""

    def __init__(self, stream: TextIO | None, console: Any) -> None:
        super().__init__(stream)
        self._console = console
        self._bar: Any = None

    def width(self) -> int:
        return min(int(self._console.width), WIDTH)

    def progress_width(self) -> int:
        return int(self._console.width) - self._bar_width() - 1

    def _bar_width(self) -> int:
        return _BAR_WIDTH if self._console.width >= 100 else _BAR_WIDTH // 2

    def show_progress(self, step: int, total: int | None, text: str) -> None:
        if self._bar is None:
            self._open_bar(total)
        self._bar.update(self._bar.task_ids[0], completed=step, description=self._safe(text), refresh=True)

    def _open_bar(self, total: int | None) -> None:
        from rich.progress import BarColumn, Progress, TextColumn
        from rich.table import Column

        # Left to itself, rich would crop a long line in the middle of a number.
        wrapping = Column(overflow="fold")
        # A refreshing thread would compete with training, and could hold a lock when workers fork.
        # Redirecting standard output is only right when it goes to a terminal too.
        self._bar = Progress(
            BarColumn(self._bar_width(), table_column=Column(no_wrap=True)),
            TextColumn("{task.description}", markup=False, table_column=wrapping),
            console=self._console,
            auto_refresh=False,
            redirect_stdout=sys.stdout.isatty(),
            redirect_stderr=sys.stderr.isatty(),
        )
        self._bar.add_task("", total=total)
        self._bar.start()

    def print(self, text: str) -> None:
        self._console.print(self._safe(text), soft_wrap=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()


class Notebook(Plain):
    """One output of the cell, which is replaced in place. It needs no widgets, and is saved with the notebook."""

    def __init__(self, ipython_display: Any) -> None:
        super().__init__(None)
        self._display = ipython_display
        self._handle: Any = None

    def show_progress(self, step: int, total: int | None, text: str) -> None:
        bar = f'<progress value="{step}" max="{total}"></progress> ' if total else ""
        # In a <pre>, the notebook takes no dollar sign for mathematics.
        page = f'<pre style="white-space: pre-wrap">{bar}{html.escape(text)}</pre>'
        forms = {"text/plain": text, "text/html": page}
        if self._handle is None:
            self._handle = self._display(forms, raw=True, display_id=True)
        else:
            self._handle.update(forms, raw=True)


class ChildOfNotebook(Plain):
    """One line that is written over, as in `!torchrun`. A cell obeys a carriage return, but no code to erase a line."""

    _length = 0

    def show_progress(self, step: int, total: int | None, text: str) -> None:
        print(f"\r{self._safe(text):{self._length}}", end="", file=self.output, flush=True)
        self._length = len(self._safe(text))

    def print(self, text: str) -> None:
        if self._length:
            print(f"\r{'':{self._length}}\r", end="", file=self.output)
        self._length = 0
        super().print(text)

    def close(self) -> None:
        if self._length:
            print(file=self.output, flush=True)


def screen_for(stream: TextIO | None) -> Plain:
    plain, kernel = Plain(stream), sys.modules.get("ipykernel.iostream")
    if stream is None and kernel is not None and isinstance(sys.stdout, kernel.OutStream):
        # A process that the kernel has forked can print to the cell, but cannot display there.
        is_fork = multiprocessing.parent_process() is not None
        return ChildOfNotebook(None) if is_fork else Notebook(importlib.import_module("IPython.display").display)
    if not plain.output.isatty():
        return plain
    if "JPY_PARENT_PID" in os.environ:  # a kernel has it, and Jupyter's own terminals do not
        return ChildOfNotebook(stream)
    from rich.console import Console

    console = Console(file=plain.output, markup=False, emoji=False, highlight=False, force_jupyter=False)
    return Terminal(stream, console) if console.is_interactive else plain
