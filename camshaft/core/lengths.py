"""Converting between iterations, steps and epochs."""

import math

from camshaft.core.state import State
from camshaft.data.feed import Feed


def total_steps(state: State, feed: Feed) -> int | None:
    """The step at which the run will end if no update is skipped. A resume gives the same answer."""
    limits = [] if state.max_steps is None else [state.max_steps]
    length, size, done = state.epoch_length, state.window.size, state.step + state.skipped_steps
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


def follow_counters(state: State, feed: Feed) -> tuple[int, int]:
    """Work out our counters from an iteration that the user set. Returns the whole epochs and further batches."""
    length, size = feed.expected_length() or state.epoch_length, state.window.size
    epochs, done = divmod(state.iteration, length) if length else (state.epoch, 0)
    state.step = epochs * math.ceil((length or 0) / size) + done // size
    state.skipped_steps, state.stopped_early, state.resumed = 0, False, state.iteration > 0
    state.in_epoch = done > 0 and feed.seeks
    if feed.seeks:
        state.epoch = epochs + state.in_epoch
    state.epoch_of_step = max(state.epoch, 1)
    return epochs, done
