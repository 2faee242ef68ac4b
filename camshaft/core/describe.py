"""The table of what runs on each event."""

from ignite.engine import Engine as IgniteEngine

from camshaft.core.events import PrivateEvents
from camshaft.core.ignite_internals import known_events, slots
from camshaft.core.notices import printable


def describe(engine: IgniteEngine) -> str:
    """Each listener in the order in which it runs, without the run's own bookkeeping."""
    rows = [("event", "phase", "handler")]
    for event in known_events(engine):
        if not isinstance(event, PrivateEvents):
            name = getattr(event, "name", event)
            shown = [slot for slot in slots(engine, event) if not slot.is_bookkeeping]
            rows += [(name, slot.phase.name, _one_line(slot.label)) for slot in shown]
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    lines = [" | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows]
    lines.insert(1, " | ".join("-" * width for width in widths))
    return "\n".join(f"| {line} |" for line in lines)


def _one_line(label: str) -> str:
    return printable(label).replace("\n", " ")
