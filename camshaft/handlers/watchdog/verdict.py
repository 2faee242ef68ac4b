"""From what the ranks report of themselves to the message of a hang."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from camshaft.kit import printable

from .stacks import Waiting

#: The last word of a rank that sends no report is one of these, or else the number of its step.
LEFT, UNHEARD = "left", "unheard"
_MOST_NAMES, _MOST_PLACES, _MOST_STACKS = 16, 8, 3

#: The values of an `incident` message.
Incident = dict[str, Any]


class Report(NamedTuple):
    rank: int
    step: int
    place: str
    #: How many events the rank has passed.
    position: int
    #: A member of `Waiting`.
    waiting: int
    stalled: float
    stacks: list[str]


def of_ranks(reports: Sequence[Report], absent: Mapping[int, str]) -> Incident:
    """`absent` has the last word of each rank that has not reported."""
    silent = [rank for rank, word in absent.items() if word not in (LEFT, UNHEARD)]
    busy = [report for report in reports if report.waiting != Waiting.YES]
    # No rank can have gone past the collective that the others wait in, so the cause is the furthest behind.
    behind = min((report.position, report.waiting) for report in busy or reports)
    suspects = [report for report in busy or reports if (report.position, report.waiting) == behind]
    ranks = [report.rank for report in suspects]
    if silent:
        suspects, ranks = [report for report in suspects if report.waiting == Waiting.NO], silent
        finding = (
            f"The others wait for {_named(silent)}, which {_is(silent)} silent: frozen, cut off, or in a C call that "
            f"holds Python's lock. Rank {silent[0]} was last heard from at step {absent[silent[0]]}, and its own "
            "standard error may say where it is."
        )
    elif absent and all(report.waiting != Waiting.NO for report in reports):
        suspects, ranks = [], list(absent)
        finding = f"The others wait for {_named(ranks)}, which {_is(ranks)} not in the run, or without a Watchdog."
    elif len(reports) == 1 and set(absent.values()) == {LEFT}:
        finding = f"The others have left the run. Rank {ranks[0]} is {_where(suspects[0])}."
    elif len(suspects) == len(reports) > 1:
        ranks, finding = [], "No rank is behind the others."
    else:
        finding = f"The others wait for {_named(ranks)}. Rank {ranks[0]} is {_where(suspects[0])}."
    others = [report for report in reports if report.rank not in ranks[:1]]
    lines = [finding, *_places(others), *_stacks(suspects)]
    return _incident(min(report.stalled for report in reports), lines, ranks[0] if ranks else None)


def of_one_process(report: Report) -> Incident:
    stacks = [f"Its {text}" for text in report.stacks]
    return _incident(report.stalled, [f"It is {_where(report)}.", *stacks], report.rank)


def without_the_store(report: Report, *, first_rank_is_frozen: bool) -> Incident:
    if first_rank_is_frozen:
        finding = "The others wait for rank 0, which is silent: it hosts the ranks' store, and that does not answer."
    else:
        finding = "The ranks' store does not answer, so each rank can speak only for itself."
    shown = [] if first_rank_is_frozen and report.waiting != Waiting.NO else [report]
    lines = [finding, *_places([report]), *_stacks(shown)]
    return _incident(report.stalled, lines, 0 if first_rank_is_frozen else None)


def _incident(seconds: float, lines: list[str], rank: int | None) -> Incident:
    text = f"The run has made no progress for {seconds:.0f} s. " + "\n".join(lines)
    return {"kind": "hang", "text": printable(text), "seconds": seconds} | ({} if rank is None else {"rank": rank})


def _where(report: Report) -> str:
    return f"{report.place}, at step {report.step}"


def _places(reports: Iterable[Report]) -> list[str]:
    by_place: dict[str, list[int]] = {}
    for report in sorted(reports, key=lambda report: (report.position, report.rank)):
        waits = "waiting for other ranks, " if report.waiting == Waiting.YES else ""
        by_place.setdefault(waits + _where(report), []).append(report.rank)
    return [f"{_named(ranks).capitalize()} {_is(ranks)} {place}." for place, ranks in by_place.items()][:_MOST_PLACES]


def _stacks(reports: Iterable[Report]) -> list[str]:
    """Return each different stack once, from the first rank that has it."""
    different: dict[str, Report] = {}
    for report in reports:
        different.setdefault(report.stacks[0], report)
    return [f"Rank {each.rank}'s {text}" for each in list(different.values())[:_MOST_STACKS] for text in each.stacks]


def _named(ranks: Sequence[int]) -> str:
    *names, last = [*map(str, ranks[:_MOST_NAMES]), *[f"{len(ranks) - _MOST_NAMES} more"] * (len(ranks) > _MOST_NAMES)]
    return f"ranks {', '.join(names)} and {last}" if names else f"rank {last}"


def _is(ranks: Sequence[int]) -> str:
    return "is" if len(ranks) == 1 else "are"
