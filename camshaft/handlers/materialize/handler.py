"""Giving values to a model that was built on the meta device."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from camshaft import Engine, Events, Handler, Phase, on
from camshaft.kit import Attachment, Run, gather_json, local_part, notify, run_of, suggest
from camshaft.storage.modules import plain_key
from camshaft.storage.places import location

from .allocating import allocate, drop_meta_state, named_modules, own_tensors, take_back
from .initializing import Init, initialize
from .loading import load

Location = str | os.PathLike[str]


class Materialize(Handler):
    """Give values to a model that was built on the meta device, after sharding, so that no rank holds all of it.

    Each tensor gets its value from the first of these sources that has one:

    1. The checkpoint that the run resumes from. `weights` is then opened only if the checkpoint leaves out frozen
       weights. Buffers with `persistent=False` are in no checkpoint, so they are initialised on a resume too.
    2. `weights`.
    3. The model's own initialisation, followed by `init`. This applies only to tensors on the meta device.

    The parameters stay the same objects, so tied weights stay tied, and an optimizer and a scheduler that you built on
    the meta model keep working. The handler works alone, or with `Shard`, `GradientSync` and `TensorParallel`, and it
    fills a loss module too. No weight is broadcast. If a run fails or is interrupted before the model has its values,
    the tensors go back to the meta device, so you can try again with the same model.

    **Loading.** Every rank must be able to read the files, and reads its own share, one tensor at a time. Values are
    converted to the type that the model was built in. A Hugging Face model's keys match with or without the base
    model's prefix, and under peft's wrappers. A notice lists the weights that the file lacks, or that the model does
    not use. It is a warning if there are both kinds, or if a missing weight is frozen.

    **Initialising.** A module's own initialisation is its `reset_parameters()`, and then the `_init_weights(module)` of
    the nearest module around it that has one. So torch's layers, Hugging Face's models with their rotary frequencies,
    and peft's plain LoRA need no `init`. Other adapters, such as DoRA or IA3, need `init` or `weights`. The values
    follow from `Seed`, or without it from the first rank's generator. They are the same for any number of ranks on one
    kind of device, since every rank draws every tensor and keeps its share. They are not the values that building the
    model on a real device would draw.

    Args:
        init: A function that is called on each module, children first, as by `model.apply(init)`. It is skipped for a
            part of the model that has all its values, and what it writes to a loaded tensor is dropped. It sees whole
            tensors on the run's device, of which only a few are in memory at a time.
        weights: A safetensors file, a Hugging Face folder, or the folder of a run or of one of its steps, on disk or
            in an object store. A run gives the weights that `load_model` takes by default: the scored weights of its
            newest checkpoint. A dict, such as `{"encoder": "a.safetensors"}`, loads each path into the submodule of
            that name, or into the model of the `Alternate` step of that name.
        name: The handler's label in messages and params.

    Raises:
        TypeError: `init` is not a function, or `weights` is neither a path nor a dict of paths.
        ValueError: The model has a lazy layer, or lacks a part that `weights` names. At the run's start, also if a
            tensor is left with no value.
        CheckpointError: At the run's start, a file has none of the model's weights, or has them quantized or in other
            shapes.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, TrainStep
        >>> from camshaft.handlers import Materialize
        >>> with torch.device("meta"):
        ...     model = torch.nn.Linear(2, 1)
        >>> engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss()))
        >>> state = engine.attach(Materialize()).run([(torch.ones(4, 2), torch.ones(4, 1))])
        >>> model.weight.device.type
        'cpu'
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
                raise ValueError(
                    f"A {type(module).__name__} has no shapes yet, so Materialize cannot allocate it. "
                    "Use a layer that is not lazy, such as Linear in place of LazyLinear."
                )
        names = [name for name, _ in attachment.run.state.model.named_modules(remove_duplicate=False)]
        for part in self._paths:
            if part not in names:
                raise ValueError(f"weights names {part!r}, which is not a part of the model.{suggest(part, names)}")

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
            notify("No tensor of the model is on the meta device, so Materialize's init has no effect.")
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
        settled = [""] if resumed else []  # the checkpoint has given every module its extra state
        for part, path in sorted(self._paths.items(), reverse=True):  # a part's own file wins over its parent's
            wanted -= load(run, part, path, wanted, tuple(settled))
            settled.append(plain_key(f"{part}."))
        initialize(run, wanted & self._blank, self.init, seed)
        self._blank, self._versions = set(), None

    def _restored(self, run: Run, versions: dict[Tensor, int]) -> set[Tensor]:
        """Return the tensors that a handler has written to since they were allocated, on any rank. Collective."""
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
