"""Converting between iterations, steps and epochs."""

import math
from bisect import bisect_left
from types import SimpleNamespace
from typing import Any, Protocol

from camshaft.data.feed import Feed
from camshaft.data.loader_reader import LoaderReader
from camshaft.data.windows import Cutter
from camshaft.distributed.layout import Layout

#: Some seconds' work. A ramp that goes on for longer, with no limit in steps, counts as having no end.
_MOST_WINDOWS_WALKED = 5_000_000


class Counters(Protocol):
    """The part of the run's state that says how far it has come, and how far it will go."""

    step: int
    skipped_steps: int
    iteration: int
    epoch: int
    epoch_of_step: int
    in_epoch: bool
    resumed: bool
    stopped_early: bool
    epoch_length: int | None
    max_steps: int | None
    max_epochs: int | None
    max_iters: int | None

    @property
    def window(self) -> Any: ...
    @property
    def layout(self) -> Layout: ...


def total_steps(state: Counters, feed: Feed) -> int | None:
    """The step at which the run will end if no update is skipped. A resume gives the same answer."""
    length, size, done = state.epoch_length, state.window.size, state.step + state.skipped_steps
    if (reader := _reader_by_samples(feed)) is not None:
        place = done, state.epoch - state.in_epoch, state.iteration, feed.done, reader.samples_done
        return _walk(state, reader.cutter, feed.epoch_length, *place)
    limits = [] if state.max_steps is None else [state.max_steps]
    if length:
        left = max((feed.length or length) - feed.done, 0) if state.in_epoch else 0
        per_epoch = math.ceil(length / size)
        if state.max_epochs is not None:
            limits.append(done + math.ceil(left / size) + (state.max_epochs - state.epoch) * per_epoch)
        if state.max_iters is not None:
            left = min(left, state.max_iters - state.iteration)
            epochs, rest = divmod(state.max_iters - state.iteration - left, length)
            limits.append(done + math.ceil(left / size) + epochs * per_epoch + math.ceil(rest / size))
    elif state.max_iters is not None and size == 1:
        limits.append(state.max_iters)
    return min(limits, default=None)


def total_epochs(state: Counters, feed: Feed, steps: int | None) -> int | None:
    """The epoch in which a run of so many steps will end."""
    if state.max_steps is None and state.max_iters is None:
        return state.max_epochs
    if steps is None or not (state.epoch_length or _reader_by_samples(feed)):
        return None
    names = (*Counters.__annotations__, "window", "layout")
    trial: Any = SimpleNamespace(
        **{name: getattr(state, name) for name in names} | {"max_steps": steps, "max_iters": None}
    )

    def is_enough(epochs: int) -> bool:
        trial.max_epochs = epochs
        return total_steps(trial, feed) == steps

    first = max(state.epoch, 1)
    return first + bisect_left(range(first, first + steps), True, key=is_enough)


def plan_settings(state: Counters, feed: Feed) -> list[Any]:
    """What the run's length follows from. While these stay the same, a resume keeps the first plan. Collective."""
    limits = [state.max_steps, state.max_epochs, state.max_iters]
    if (reader := _reader_by_samples(feed)) is None:
        return [feed.expected_length(), state.window.size, *limits, state.layout.data_size]
    cutter = reader.cutter
    if cutter.drop_last and state.max_epochs is None and state.max_iters is None:  # otherwise the walk checks
        first, left = state.step + state.skipped_steps, (state.max_steps or 0) - state.step
        for number in range(first, first + min(left, _MOST_WINDOWS_WALKED if callable(cutter.samples) else 1)):
            cutter.check_fits(number)
    counts_batches = feed.epoch_length is not None or state.max_iters is not None
    batches = [feed.epoch_length, cutter.round_size] if counts_batches else []
    return ["samples", cutter.total, cutter.wanted(0), _walk(state, cutter, feed.epoch_length), *limits, *batches]


def follow_counters(state: Counters, feed: Feed) -> tuple[int, int]:
    """Work out our counters from an iteration that the user set. Returns the whole epochs and further batches."""
    if state.iteration and _reader_by_samples(feed) is not None:
        raise ValueError(
            "The iteration was set from outside, as by ignite's load_state_dict, but under Accumulate(samples=...) "
            "an iteration does not tell how many samples are done. Resume with camshaft's Checkpoint."
        )
    length, size = feed.expected_length() or state.epoch_length, state.window.size
    epochs, done = divmod(state.iteration, length) if length else (state.epoch, 0)
    state.step = epochs * math.ceil((length or 0) / size) + done // size
    state.skipped_steps, state.stopped_early, state.resumed = 0, False, state.iteration > 0
    state.in_epoch = done > 0 and feed.seeks
    if feed.seeks:
        state.epoch = epochs + state.in_epoch
    state.epoch_of_step = max(state.epoch, 1)
    return epochs, done


def _reader_by_samples(feed: Feed) -> LoaderReader | None:
    reader = feed.reader if feed.seeks else None
    return reader if isinstance(reader, LoaderReader) and reader.samples is not None else None


def _walk(
    state: Counters,
    cutter: Cutter,
    epoch_length: int | None,
    windows: int = 0,
    epochs: int = 0,
    iterations: int = 0,
    done: int = 0,
    sample: int = 0,
) -> int | None:
    """Go through windows of a set number of samples to the first limit, from a place with these counts behind it.

    `done` counts the epoch's iterations, and `sample` the pass's samples. Equal windows, and equal passes,
    are taken in one stride.
    """
    if state.max_epochs is None and state.max_iters is None:
        return state.max_steps
    limits = state.max_steps, state.max_epochs, state.max_iters
    most_windows, most_epochs, most_iterations = (2**63 if limit is None else limit for limit in limits)
    is_ramp, pass_starts = callable(cutter.samples), dict[int, tuple[int, int, int]]()
    for _ in range(_MOST_WINDOWS_WALKED + 2 * (state.max_steps or 0)):
        if epoch_length is not None and done >= epoch_length:
            epochs, done = epochs + 1, 0
        if windows >= most_windows or epochs >= most_epochs or iterations >= most_iterations:
            return min(windows, most_windows)
        room = min(most_iterations - iterations, epoch_length - done if epoch_length else 2**63)
        span = cutter.span(sample, windows, room)
        if span is not None:
            is_full = not is_ramp and span.size == cutter.samples
            count = min((cutter.total - sample) // span.size, room // span.rounds) if is_full else 1
            windows, sample = windows + count, sample + count * span.size
            iterations, done = iterations + count * span.rounds, done + count * span.rounds
            continue
        if not sample:
            if windows >= state.step + state.skipped_steps:
                cutter.check_fits(windows)
            return windows or None  # the data is empty, which the loop reports
        sample, (epochs, done) = 0, (epochs, done) if epoch_length else (epochs + 1, 0)
        if not is_ramp and done in pass_starts:
            now = windows, epochs, iterations
            period = [after - before for before, after in zip(pass_starts.pop(done), now, strict=True)]
            left = most_windows - windows, most_epochs - epochs, most_iterations - iterations
            times = max(min((rest - 1) // each for rest, each in zip(left, period, strict=True) if each), 0)
            windows, epochs, iterations = (each + times * more for each, more in zip(now, period, strict=True))
            pass_starts.clear()
        pass_starts[done] = windows, epochs, iterations
    return None
