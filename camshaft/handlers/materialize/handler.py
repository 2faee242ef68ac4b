"""Giving values to a model that was built on the meta device."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from camshaft import Engine, Events, Handler, Phase, on
from camshaft.kit import Attachment, Run, gather_json, local_part, notify, run_of, suggest
from camshaft.storage.places import location

from .allocating import allocate, drop_meta_state, named_modules, own_tensors, take_back
from .initializing import Init, initialize
from .loading import load

Location = str | os.PathLike[str]


class Materialize(Handler):
    """Give a model that was built on the meta device its values, after sharding, so that no rank holds all of it.

    What `weights` lacks gets the model's own initialisation and then `init`, with the same result on any number
    of ranks. A tensor that is left without a value is an error. A resume skips what its checkpoint has.

    Args:
        init: called as `init(module)` on each module that lacks a value, and on its parents, children first.
            It sees whole tensors, and what it writes to those that were loaded is dropped.
        weights: a safetensors file, a Hugging Face folder, or a run's or a step's folder. It may be a URL in an
            object store. A dict of these, by the name of a submodule or of an `Alternate`'s step, loads each into
            that part.

    >>> from camshaft import TrainStep
    >>> with torch.device("meta"):
    ...     model = nn.Linear(2, 1)
    >>> engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), nn.MSELoss())).attach(Materialize())
    >>> engine.run([(torch.ones(4, 2), torch.ones(4, 1))]).step, model.weight.device.type
    (1, 'cpu')
    """

    needs = "model"
    claims = ("give the model its values",)
    reported_metrics = ()

    def __init__(
        self,
        init: Init | None = None,
        weights: Location | Mapping[str, Location] | None = None,
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        if init is not None and (not callable(init) or isinstance(init, nn.Module)):
            raise TypeError(f"init must be a function of a module, not {init!r}. A path goes in weights=.")
        parts = {} if weights is None else weights if isinstance(weights, Mapping) else {"": weights}
        if not all(isinstance(path, str | os.PathLike) for path in parts.values()):
            raise TypeError("weights must be a path, or a dict of paths by the name of a part of the model.")
        self.init = init
        self.weights = weights
        self._paths = {part: location("weights", path).expanduser() for part, path in parts.items()}
        self._blank: set[Tensor] = set()
        #: The version of each tensor before any checkpoint was restored. It is None once all have their values.
        self._versions: dict[Tensor, int] | None = {}

    def settings(self) -> dict[str, Any]:
        paths = {f"weights.{part}" if part else "weights": str(path) for part, path in self._paths.items()}
        return {"init": self.init, **paths}

    def on_attach(self, attachment: Attachment) -> None:
        for module in named_modules(attachment.run).values():
            if any(is_lazy(tensor) for _, tensor in own_tensors(module)):
                raise ValueError(f"A {type(module).__name__} has no shapes yet. Use the layer that takes its sizes.")
        names = [name for name, _ in attachment.run.state.model.named_modules(remove_duplicate=False)]
        for part in self._paths:
            if part not in names:
                raise ValueError(f"weights names {part!r}, which is no part of the model.{suggest(part, names)}")

    @on(Events.STARTED, phase=Phase.PLACE)
    def _prepare_optimizers(self, engine: Engine) -> None:
        drop_meta_state(run_of(engine).state.optimizers)

    @on(Events.STARTED, phase=Phase.ALLOCATE)
    def _allocate(self, engine: Engine) -> None:
        run = run_of(engine)
        if self._versions is None:
            return
        modules, device = named_modules(run).values(), run.state.device
        on_host = any(handler.keeps_shards_on_host() for handler in run.handlers_with("keeps_shards_on_host"))
        for tensor in self._blank:  # an earlier start has failed half way
            local_part(tensor).detach().zero_()
        self._blank.update(allocate(modules, device, torch.device("cpu") if on_host else device))
        if self.init is not None and not self._blank and run.state.layout.rank == 0:
            notify("No tensor of the model is on the meta device, so Materialize's init changes none.")
        self._versions = {tensor: tensor._version for module in modules for _, tensor in own_tensors(module)}
        if not run.is_active:  # as before a validation of its own, where no later phase comes
            try:
                self._give_values(run, resumed=False)
            except BaseException as error:
                self._undo(engine, error)
                raise

    @on(Events.EXCEPTION_RAISED, phase=Phase.FINISH)
    def _undo(self, engine: Engine, error: BaseException) -> None:
        if self._blank:
            self._blank = take_back(named_modules(run_of(engine)).values(), self._blank, error)

    @on(Events.STARTED, phase=Phase.INITIALIZE)
    def _fill(self, engine: Engine) -> None:
        self._give_values(run_of(engine), resumed=run_of(engine).state.resumed)

    def _give_values(self, run: Run, *, resumed: bool) -> None:
        if self._versions is None:
            return
        wanted = set(self._versions) - (self._restored(run, self._versions) if resumed else set())
        seed = _seed_of(run)
        for part, path in sorted(self._paths.items(), reverse=True):  # a part's own file wins over its parent's
            wanted -= load(run, run.state.model.get_submodule(part), path, wanted)
        initialize(run, wanted & self._blank, self.init, seed)
        self._blank, self._versions = set(), None

    def _restored(self, run: Run, versions: dict[Tensor, int]) -> set[Tensor]:
        """Those that a handler has written to since they were allocated, on any rank. Collective."""
        tensors = list(versions)
        written = "".join(
            "x" if each._version != versions[each] or (each in self._blank and local_part(each).any()) else "-"
            for each in tensors
        )
        everyones = set(gather_json(run.state.layout, written))
        return {
            each for index, each in enumerate(tensors) if any(marks[index : index + 1] == "x" for marks in everyones)
        }


def _seed_of(run: Run) -> int:
    """The run's seed, or else a draw from the first rank's generator. Collective."""
    offers = [handler.offered_seed() for handler in run.handlers_with("offered_seed")]
    return int(gather_json(run.state.layout, int(offers[0] if offers else torch.randint(2**62, (), device="cpu")))[0])
