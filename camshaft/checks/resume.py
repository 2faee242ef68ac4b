"""Trying on the user's own engine that a resumed run ends on the same bits."""

import contextlib
import io
import tempfile
import warnings
from typing import Any, cast

import torch
from torch import Tensor, nn

from camshaft import Engine, Events, Every
from camshaft.checks.trial import Build, PromiseReport, built, difference
from camshaft.handlers import Checkpoint
from camshaft.kit import check_integer, fingerprint, preserved_randomness, unwrapped


def check_resume(build: Build, *, steps: int = 4) -> PromiseReport:
    """Check that your run ends on the same weights, bit for bit, if it is stopped and resumed.

    The check compares an uninterrupted run with runs that are stopped, built anew and resumed, one for each step
    before the last. It then does the same with epochs of one step, since some state changes only at an epoch's end.
    If the weights or buffers differ, the report names the likely cause: other batches, a scheduler that is not
    saved, an attribute that nothing saves, or a run that is not repeatable at all.

    It runs in one process. Your `Checkpoint`, `EventBus` and `Profile` are detached first, so they write nothing.
    The check's own checkpoints go to a temporary folder, with your `Checkpoint`'s `extra` and `save_frozen`.

    Args:
        build: A function that makes a new model and engine at each call, and returns `(engine, data)`. It is called
            up to `4 * steps` times, and the global random generators are seeded before each call.
        steps: The length of each run, in updates. It must be at least 2.

    Returns:
        A report that prints, with `ok`, `largest_difference`, `first_tensor` and `cause`. The difference is
        absolute. `first_tensor` and `cause` are None if the check passes.

    Raises:
        ValueError: `steps` is less than 2, the engine has run before or has no optimizer, or the weights
            do not stay finite.
        TypeError: `build` does not return `(engine, data)`.
        RuntimeError: The program was launched on several ranks.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, TrainStep
        >>> from camshaft.checks import check_resume
        >>> def build():
        ...     model = torch.nn.Linear(4, 1)
        ...     engine = Engine(TrainStep(model, torch.optim.AdamW(model.parameters()), torch.nn.MSELoss()))
        ...     return engine, [(torch.randn(8, 4), torch.randn(8, 1)) for _ in range(3)]
        >>> print(check_resume(build, steps=2))
        An interrupted run equals an uninterrupted one: holds
          largest difference: 0
    """
    check_integer("steps", steps, minimum=2)
    with preserved_randomness():
        report = _try(build, steps, short_epochs=False)
        # A few steps seldom reach an epoch's end, where some state changes.
        return _try(build, steps, short_epochs=True) if report.ok else report


def _try(build: Build, steps: int, *, short_epochs: bool) -> PromiseReport:
    promise = "An interrupted run equals an uninterrupted one"
    with tempfile.TemporaryDirectory() as folder:

        def attempt(name: object, stop: int | None = None) -> _Attempt:
            return _Attempt(build, f"{folder}/{name}", steps, stop, short_epochs)

        straight = attempt("straight")
        if not all(each.isfinite().all() for each in straight.run.state.model.parameters() if each.grad is not None):
            raise ValueError(
                "check_resume has nothing to compare, since the weights did not stay finite. "
                "Attach GuardNonFinite to a run to find the cause."
            )
        largest, first = straight.compare(again := attempt("again"))
        if first is not None:
            cause = "Even two uninterrupted runs differ. Look for an unseeded generator, or a non-deterministic kernel."
            return PromiseReport(promise, largest, first, cause)
        for stop in range(1, steps):
            stopped, resumed = attempt(stop, stop), attempt(stop)
            largest, first = straight.compare(resumed)
            if first is not None:
                cause = f"After a stop at step {stop}: {_resume_cause(straight, again, stopped, resumed)}"
                return PromiseReport(promise, largest, first, cause)
    return PromiseReport(promise, 0.0)


class _Attempt:
    def __init__(self, build: Build, folder: str, steps: int, stop: int | None, short_epochs: bool) -> None:
        self.run, data, users = built(build)
        engine, state = self.run.engine, self.run.state
        self.batches: dict[int, int | None] = {}
        self.rates: dict[int, Any] = {}
        self.at_start: dict[str, Any] = {}
        extra, save_frozen = (None, True) if users is None else (users.extra, users.save_frozen)
        self._saver = Checkpoint(folder, Every(steps=steps), keep_last=1, extra=extra, save_frozen=save_frozen)
        self._saver.attach(engine)
        engine.add_event_handler(Events.STARTED, lambda: self.at_start.update(self.attributes()))
        engine.add_event_handler(
            Events.ITERATION_STARTED, lambda: self.batches.update({state.iteration: fingerprint(state.batch)})
        )
        engine.add_event_handler(
            Events.OPTIMIZER_STEPPED, lambda: self.rates.update({state.step: state.metrics.get("train/lr")})
        )
        if stop is not None:
            engine.add_event_handler(Events.OPTIMIZER_STEPPED(once=stop), lambda: cast(Engine, engine).request_stop())
        with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("always")
            length = state.window.size if short_epochs else None
            if isinstance(engine, Engine):
                engine.run(data, epoch_length=length, max_steps=steps)
            else:
                engine.run(data, max_iters=steps * state.window.size, epoch_length=length)
        self.warnings = [str(each.message) for each in caught if "uninterrupted" in str(each.message)]

    def compare(self, other: "_Attempt") -> tuple[float, str | None]:
        theirs = unwrapped(other.run.state.model).state_dict()
        differences = {
            name: difference(value.detach().cpu(), theirs[name].detach().cpu())
            for name, value in unwrapped(self.run.state.model).state_dict().items()
            if isinstance(value, Tensor)
        }
        return max(differences.values(), default=0.0), next((name for name, size in differences.items() if size), None)

    def attributes(self) -> dict[str, Any]:
        """Numbers, tensors and generators kept on modules, handlers and the step."""
        owners: dict[str, Any] = {handler.name: handler for handler in self.run.handlers if handler is not self._saver}
        owners |= {} if self.run.step is None else {type(self.run.step).__name__: self.run.step}
        for label, root in zip(("model", "loss_fn"), self.run.modules, strict=False):
            owners |= dict(root.named_modules(prefix=label))
        found = {}
        for label, owner in owners.items():
            for name, value in {**vars(owner), **(owner._buffers if isinstance(owner, nn.Module) else {})}.items():
                value = value.get_state() if isinstance(value, torch.Generator) else value
                if isinstance(value, Tensor | int | float):
                    found[f"{label}.{name}"] = fingerprint(value) if isinstance(value, Tensor) else repr(value)
        return found


def _resume_cause(straight: _Attempt, again: _Attempt, stopped: _Attempt, resumed: _Attempt) -> str:
    if any(straight.batches.get(iteration, mark) != mark for iteration, mark in resumed.batches.items()):
        return "the data gives other batches. Use camshaft.Loader, or give the data a state_dict. " + " ".join(
            resumed.warnings
        )
    if any(straight.rates.get(step, rate) != rate for step, rate in resumed.rates.items()):
        return "the learning rate differs, so a scheduler's state is not saved. Attach it with Schedule(scheduler)."
    # What differs even between two uninterrupted runs, as a timer does, is not the cause.
    repeatable = dict(straight.attributes().items() & again.attributes().items())
    lost = [
        name
        for name, value in stopped.attributes().items()
        if name in repeatable and resumed.at_start.get(name) != value
    ]
    where = f" ({', '.join(lost[:5])})" if lost else ", perhaps in a closure or a global"
    remedy = "Make it a buffer, give its handler a state_dict, or use Checkpoint(extra=...)."
    return f"there is state that nothing saves{where}. {remedy}"
