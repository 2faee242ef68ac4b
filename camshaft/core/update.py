"""Closing a window: what our step and an adopted one do alike."""

from camshaft.core.events import Events
from camshaft.core.run import Run
from camshaft.core.trainee import learning_rates


def offer_gradients(run: Run, point: int = 0) -> None:
    """Let the handlers work on the gradients. Afterwards all ranks agree on `window.skipped`."""
    state = run.state
    run.agree(totals=True, point=point)
    if not state.window.count:
        state.window.skip("the window has no targets")
    state.metrics.pop("train/grad_norm", None)
    run.fire(Events.GRADIENTS_READY)
    if run.late_skips:
        run.agree(point=point)


def close_window(run: Run, *, applied: bool) -> None:
    state, window = run.state, run.state.window
    window.is_open, window.applied = False, applied
    if not applied:
        state.skipped_steps += 1
        run.fire(Events.STEP_SKIPPED)
        return
    state.step, state._epoch_of_step = state.step + 1, state.epoch
    metrics = state.metrics
    for name, mean in window._losses.on_device().items():
        metrics["train/" + name] = mean
    if state.optimizers:
        metrics.update(learning_rates(state.optimizers))  # before a schedule moves on
    run.fire(Events.OPTIMIZER_STEPPED)
