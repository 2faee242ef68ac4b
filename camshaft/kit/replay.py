"""Making a window's passes a second time, with no effect on the run."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from camshaft.common.buffers import Buffers
from camshaft.common.metric_writes import Metrics
from camshaft.common.models import is_distributed
from camshaft.common.notices import warn
from camshaft.common.snapshots import attributes_kept, generators_within, parameters_kept, states_kept
from camshaft.common.torch_modes import with_lost_arguments
from camshaft.compat.adopt import prepare
from camshaft.compat.ignite_internals import entries_by_event
from camshaft.core.events import Events, Phase
from camshaft.data import draws, randomness
from camshaft.data.batches import map_tensors
from camshaft.data.reader import Indices
from camshaft.distributed.collectives import gather_json
from camshaft.kit.run import Run
from camshaft.losses.loss import Loss

_OF_A_PASS = (Events.FORWARD_STARTED, Events.FORWARD_COMPLETED, Events.BACKWARD_STARTED, Events.BACKWARD_COMPLETED)

#: Makes a call of torch's: `watch(function, args, kwargs)` returns `function(*args, **kwargs)`.
Watch = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class Held(NamedTuple):
    """One of the window's batches."""

    #: A copy, or None if there was no room for it.
    batch: Any
    iteration: int
    filler: bool
    indices: Indices
    random: tuple[randomness.RandomState, list[Any]] | None


class Replay:
    """Make a window's forward and backward passes a second time and watch them, with no effect on the run.

    It holds copies of the window's batches, of the random states and of the model's buffers. `GuardNonFinite` uses
    it to find the operation that made a NaN. Call `hold` before each batch. On `GRADIENTS_READY`, call `obstacle`,
    and if there is none, `run`.

    Args:
        run: The engine's `Run`.
        most_bytes: How many bytes of a window's batches to hold. A larger window cannot be replayed.

    Attributes:
        held: The window's batches so far. Each has `batch` (a copy, or None if there was no room), `iteration`,
            `filler` and `indices`. The last is None, or a function that returns the samples' indices in a
            `Loader`'s dataset.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, Events, TrainStep
        >>> from camshaft.kit import Replay, run_of
        >>> model, calls = torch.nn.Linear(1, 1), []
        >>> engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss()))
        >>> replay = Replay(run_of(engine), most_bytes=2**20)
        >>> def watch(function, args, kwargs):
        ...     calls.append(function.__name__)
        ...     return function(*args, **kwargs)
        >>> _ = engine.add_event_handler(Events.STEP_STARTED, replay.hold)
        >>> _ = engine.add_event_handler(Events.GRADIENTS_READY, lambda: replay.run(watch))
        >>> engine.run([(torch.ones(1, 1), torch.ones(1, 1))]).step, "mse_loss" in calls
        (1, True)
    """

    def __init__(self, run: Run, *, most_bytes: float) -> None:
        self._run, self._controller, self._most_bytes = run, prepare(run.engine), most_bytes
        self.held: list[Held] = []
        self._bytes = 0.0
        self._buffers = Buffers(run.modules)
        #: Those that the model, the step and the listeners keep for themselves.
        self._generators: list[Any] | None = None

    def hold(self) -> None:
        """Copy the current batch and the random states, just before the step gets the batch.

        For a window's first batch, call it at a late phase of `STEP_STARTED`. That also lets go of the window
        before. For each further batch, call it at a late phase of `ITERATION_STARTED`.
        """
        state, batch, random = self._run.state, None, None
        if state.window.batches == 1:
            self.release()
            self._buffers.take()
        if self._bytes < self._most_bytes:
            batch = self._copy_if_it_fits(state.batch)
        if self._bytes < self._most_bytes:
            if self._generators is None:
                self._generators = self._find_generators()
            random = draws.capture(state.device), list(map(randomness.state_of, self._generators))
        indices = self._controller.epochs.feed.indices
        self.held.append(Held(batch, state.iteration, state.filler, indices, random))

    def _copy_if_it_fits(self, batch: Any) -> Any:
        def copy(tensor: Tensor) -> Tensor:
            self._bytes += tensor.numel() * tensor.element_size() if tensor.layout is torch.strided else 0
            return _copy(tensor) if self._bytes < self._most_bytes else tensor

        batch = _copy_of(batch, copy)
        if self._bytes < self._most_bytes:
            return batch
        self.held = [each._replace(batch=None, random=None) for each in self.held]
        return None

    def restore_buffers(self) -> None:
        """Give the buffers the values that they had when the window began, as `preserved_buffers` does.

        It warns if a buffer that is newer than the window holds NaN.
        """
        if spoilt := self._buffers.put_back():
            warn(
                f"These buffers hold NaN and have no earlier value to go back to: {', '.join(spoilt)}. They were made "
                "during the skipped update. Register them when the model is built, with None if they have no value yet."
            )

    def release(self) -> None:
        """Let go of the batches."""
        self.held, self._bytes = [], 0.0

    def obstacle(self) -> str | None:
        """Return why the window cannot be replayed. All ranks must call it, and all get the same answer.

        Returns:
            Words for a message, such as "its batches are too large to hold", or None if `run` may be called.
        """
        run, state = self._run, self._run.state
        if any(gather_json(state.layout, any(each.random is None for each in self.held))):
            return "its batches are too large to hold" if self._most_bytes else "the replay is turned off"
        if run.step is None and state.loss_fn is None:
            return "adopt was given no loss_fn"
        if run.step is None and state.layout.world_size > 1 and self._model_talks_to_other_ranks():
            return "the adopted step's model communicates with other ranks"
        return None

    def _model_talks_to_other_ranks(self) -> bool:
        state = self._run.state
        has_synced_norms = any(isinstance(module, nn.SyncBatchNorm) for module in state.model.modules())
        return has_synced_norms or is_distributed(state.model) or state.layout.ensemble_size > 1

    def run(self, watch: Watch, begin: Callable[[Held], None] | None = None) -> bool:
        """Make the window's passes again, without compilation.

        All ranks must call it on `GRADIENTS_READY`, after `Phase.NORMALIZE`. The forward and backward events fire
        again. An adopted step function is not called. The `forward` and `loss_fn` that were given to `adopt` stand
        in for it.

        Args:
            watch: Called as `watch(function, args, kwargs)` in place of each torch function that the passes call.
                It must return `function(*args, **kwargs)`.
            begin: Called before each batch, with the batch's entry of `held`. The entry has a new copy of the
                batch, which the step then gets.

        Returns:
            Whether the gradients came out finite.
        """
        state, keeper, is_adopted = self._run.state, self._controller.keeper, self._run.step is None
        with self._leaving_no_trace(), torch.compiler.set_stance("force_eager"), torch.enable_grad():
            self._buffers.put_back()
            skipped, state.window.is_open = state.window.skipped, False
            for held in self.held:
                held = held._replace(batch=_copy_of(held.batch))
                keeper.add_batch(last=held.iteration == self.held[-1].iteration)
                state.batch, state.iteration, state.filler = held.batch, held.iteration, held.filler
                state.window.skipped = skipped  # so that an fp16 overflow does not count twice
                self._rewind_generators(held)
                if begin is not None:
                    begin(held)
                with _Watching(watch):
                    self._pass_as_adopted() if is_adopted else keeper.add_gradients()
            if is_adopted:
                return all(_is_finite(gradient) for gradient in state.window.gradients())
            keeper.complete_gradients()  # which also ends what sharding has begun
            return bool(state.window.gradient_norm().isfinite())

    def _rewind_generators(self, held: Held) -> None:
        assert held.random is not None and self._generators is not None
        randomness.restore(held.random[0], self._run.state.device)
        for generator, before in zip(self._generators, held.random[1], strict=True):
            randomness.set_state(generator, before)

    def _pass_as_adopted(self) -> None:
        state = self._run.state
        if state.filler or state.loss_fn is None:
            return
        result: Any = state.loss_fn(*self._controller.step.forward(state.model, state.batch))
        terms: Any = result.values() if isinstance(result, Mapping) else [result]
        torch.autograd.backward([term.value if isinstance(term, Loss) else term for term in terms])

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        run, controller, state, keeper = self._run, self._controller, self._run.state, self._controller.keeper
        listening = [each.handler for each in run.listeners() if each.handler is not None and _is_replayed(each)]
        holders = list(
            {id(each): each for each in (*listening, *self._steps(), *controller.needs.extra.values())}.values()
        )
        parts = [part for module in run.modules for part in module.modules()]
        with ExitStack() as undo:
            undo.enter_context(randomness.preserved_randomness(state.device))
            for generator in self._find_generators():
                undo.callback(randomness.set_state, generator, randomness.state_of(generator))
            undo.enter_context(states_kept(holders))
            bookkeeping = state, run.engine.state, state.window, keeper, keeper.inbox, controller.turns
            undo.enter_context(attributes_kept([*bookkeeping, *holders, *parts, state.loss_fn]))
            undo.callback(Buffers(run.modules).take().put_back, caches=True)
            undo.enter_context(parameters_kept(dict.fromkeys(p for each in run.modules for p in each.parameters())))
            # The replay writes to copies of these, which are dropped when the attributes are put back.
            state.metrics, keeper.inbox.values = Metrics(state.metrics), []
            controller.turns.references = dict(controller.turns.references)
            yield

    def _steps(self) -> list[Any]:
        return [self._controller.step, *self._run.steps.values()]

    def _find_generators(self) -> list[Any]:
        entries = entries_by_event(self._run.engine)
        calls = [entry for event in _OF_A_PASS for entry in entries[event]]
        listeners = [each for function, args, _ in calls for each in (inspect.unwrap(function), *args)]
        parts = [part for module in self._run.modules for part in module.modules()]
        forwards = [inspect.getattr_static(part, "forward", None) for part in parts]
        return generators_within([*self._steps(), *listeners, *parts, *forwards])


class _Watching(TorchFunctionMode):
    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._watch(func, args, with_lost_arguments(func, kwargs))


def _is_replayed(listener: Any) -> bool:
    completes = listener.event == Events.GRADIENTS_READY and listener.phase.position <= Phase.NORMALIZE.position
    return completes or listener.event in _OF_A_PASS


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_() if tensor.requires_grad else tensor.clone()


def _copy_of(batch: Any, copy: Callable[[Tensor], Tensor] = _copy) -> Any:
    try:
        return map_tensors(batch, copy)
    except TypeError:  # a container that cannot be rebuilt is held as it is, as any other object is
        return batch


def _is_finite(gradient: Tensor) -> bool:
    return bool((gradient.coalesce().values() if gradient.is_sparse else gradient).isfinite().all())
