"""Progress on a terminal, in a log file or in a notebook."""

from camshaft.sinks.console.sink import ConsoleSink

__all__ = ["ConsoleSink"]
