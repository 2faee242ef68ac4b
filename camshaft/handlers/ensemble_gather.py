"""One ensemble, with its members spread over ranks."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from camshaft import Engine, Events, Handler, Phase, State, on
from camshaft.ensemble import gather_tensor
from camshaft.ensemble.noise import NoiseKeys, forget_draws, keyed_by
from camshaft.kit import (
    Attachment,
    Run,
    batch_size,
    check_integer,
    fingerprint,
    map_tensors,
    run_of,
    same_on_all_ranks,
    warn,
)


class EnsembleGather(Handler):
    """Spread an ensemble's members over ranks, and join them before the loss.

    The model returns `[batch, members, ...]`, and the loss sees the members of all ranks in the group. The update
    equals that of one process that makes them all. The handler works in training, validation, `evaluate` and
    `predict`. Ranks may have different numbers of members, but each rank must keep its number.

    To train on several ranks, attach `GradientSync` or `Shard` too. If the model draws from torch's global
    generator, also attach `Seed`, so that each rank draws other noise. The handler tells `member_noise` which
    members this rank makes, so attach it in one process too if the model calls that.

    The first batch is checked. Different targets within a group are an error. Identical members on all ranks are an
    error in training if the ranks have the same random state, and otherwise a warning.

    Args:
        ranks: How many ranks make one ensemble. By default all do. With more ranks than this, the groups are
            data-parallel. `Loader` gives the ranks of a group the same batch.
        repeat: The number of members on each rank, for a model that makes one member a call. Each sample of the
            batch's tensors is repeated this many times, and the `[batch * repeat, ...]` prediction is reshaped to
            `[batch, repeat, ...]`.
        name: The handler's label in messages and params.

    Raises:
        ValueError: `ranks` or `repeat` is not a whole number of at least 1.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, TrainStep
        >>> from camshaft.ensemble import CRPSLoss
        >>> from camshaft.handlers import EnsembleGather, GradientSync, Seed
        >>> model = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(4, 2))
        >>> engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), CRPSLoss()))
        >>> engine = engine.attach(EnsembleGather(repeat=3), GradientSync(), Seed(0))
        >>> engine.run([(torch.ones(8, 4), torch.ones(8, 2))]).output["y_pred"].shape
        torch.Size([8, 3, 2])
    """

    needs = "model"
    claims = ("gather the ensemble",)
    reported_metrics = ()

    def __init__(self, ranks: int | None = None, *, repeat: int | None = None, name: str | None = None) -> None:
        super().__init__(name=name)
        check_integer("ranks", ranks, optional=True)
        check_integer("repeat", repeat, optional=True)
        self.ranks = ranks
        self.repeat = repeat
        self._samples = 0
        #: Each rank's number of members, in training and in validation.
        self._sizes: dict[bool, list[int]] = {}
        #: In training and in validation: the number of this rank's first member, by how many it draws noise for.
        self._first_members: dict[bool, dict[int, int]] = {True: {}, False: {}}
        #: The keys of each of the window's batches, and of the current validation batch.
        self._window_keys: dict[int, NoiseKeys] = {}
        self._validation_keys: NoiseKeys | None = None

    def on_attach(self, attachment: Attachment) -> None:
        attachment.need_layout(ensemble_size=self.ranks or "all")

    @on(Events.STEP_STARTED, phase=Phase.SEED)
    def _begin_window(self, engine: Engine) -> None:
        self._window_keys = {}

    @on(Events.GRADIENTS_READY, phase=Phase.PLACE)
    @same_on_all_ranks
    def _end_window(self, engine: Engine) -> None:
        """A further pass repeats the window, and counts its draws from the start. An adopted step's may be new."""
        if run_of(engine).step is not None:
            self._window_keys = {}

    @on(Events.VALIDATION_STARTED, phase=Phase.SEED)
    def _begin_validation(self, engine: Engine) -> None:
        """A forecast may have more members than the last validation had."""
        self._sizes.pop(False, None)
        self._first_members[False], self._validation_keys = {}, None

    @on(Events.VALIDATION_BATCH_READ, phase=Phase.SEED)
    def _begin_validation_batch(self, engine: Engine) -> None:
        number = 0 if self._validation_keys is None else self._validation_keys.place[1] + 1
        self._validation_keys = self._keys(run_of(engine), number, training=False)

    @on(Events.FORWARD_STARTED | Events.VALIDATION_FORWARD_STARTED, phase=Phase.FINISH)
    def _repeat_batch(self, engine: Engine) -> None:
        run = run_of(engine)
        run.state.batch = self._repeated(run.state.batch)
        keys = self._training_keys(run) if engine.last_event_name == Events.FORWARD_STARTED else self._validation_keys
        if keys is not None:
            run.state.forward_contexts.enter_context(keyed_by(keys))

    @on(Events.FORWARD_COMPLETED | Events.VALIDATION_FORWARD_COMPLETED, phase=Phase.SYNC)
    def _gather(self, engine: Engine) -> None:
        state = run_of(engine).state
        if self.repeat is not None:
            rows = self._samples * self.repeat
            state.target = map_tensors(state.target, lambda t: t[:: self.repeat] if t.ndim and len(t) == rows else t)
        training = engine.last_event_name == Events.FORWARD_COMPLETED
        state.prediction = self._gathered(state, state.prediction, state.target, training)

    @on(Events.ITERATION_STARTED, phase=Phase.SYNC)
    def _hook_adopted_model(self, engine: Engine) -> None:
        """Only for this batch, so that nobody copies the model with hooks on it."""
        state = run_of(engine).state
        if run_of(engine).step is not None:
            return
        target = state.batch[1] if isinstance(state.batch, tuple | list) and len(state.batch) == 2 else None

        def repeat_inputs(model: nn.Module, inputs: Any) -> Any:
            state.batch_contexts.enter_context(keyed_by(self._training_keys(run_of(engine))))
            return self._repeated(inputs)

        def gather_output(model: nn.Module, inputs: Any, prediction: Any) -> Tensor:
            return self._gathered(state, prediction, target, training=True)

        state.batch_contexts.callback(state.model.register_forward_pre_hook(repeat_inputs).remove)
        state.batch_contexts.callback(state.model.register_forward_hook(gather_output).remove)

    def _training_keys(self, run: Run) -> NoiseKeys:
        number = run.state.window.batches
        if number not in self._window_keys:
            self._window_keys[number] = self._keys(run, number, training=True)
        run.state.batch_contexts.callback(forget_draws)
        return self._window_keys[number]

    def _keys(self, run: Run, number: int, *, training: bool) -> NoiseKeys:
        """Every validation has the same noise, so that its scores differ by the weights alone."""
        state, seeds = run.state, [handler.offered_seed() for handler in run.handlers_with("offered_seed")]
        step = seeds[0] if seeds else 0, state.step + state.skipped_steps if training else "validation"
        first_member = partial(_first_member, state, self._first_members[training])
        return NoiseKeys(step, (state.layout.data_rank, number), self.repeat, first_member, training)

    def _repeated(self, batch: Any) -> Any:
        if self.repeat is None:
            return batch
        samples, repeat = batch_size(batch) or 0, self.repeat
        self._samples = samples
        return map_tensors(batch, lambda t: t.repeat_interleave(repeat, 0) if t.ndim and len(t) == samples else t)

    def _gathered(self, state: State, prediction: Any, target: Any, training: bool) -> Tensor:
        if isinstance(prediction, Tensor) and prediction.ndim and self.repeat is not None:
            prediction = prediction.unflatten(0, (self._samples, self.repeat))
        if not isinstance(prediction, Tensor) or prediction.ndim < 2:
            raise ValueError(
                "EnsembleGather needs the prediction as one tensor of [batch, members, ...]. "
                "For a model that makes one member a call, pass repeat=."
            )
        if state.layout.ensemble_size == 1:
            return prediction
        group = state.layout.mesh.get_group("ensemble")
        if training not in self._sizes:
            self._sizes[training] = self._compare(state, prediction, target, group, training)
        return gather_tensor(prediction, 1, group, sizes=self._sizes[training])

    def _compare(self, state: State, prediction: Tensor, target: Any, group: Any, training: bool) -> list[int]:
        """Check the group's first batch, and return each rank's number of members."""
        marks = [fingerprint(value) or 0 for value in (target, prediction, torch.get_rng_state())]
        mine = torch.tensor([[prediction.shape[1], *marks]], device=prediction.device)
        sizes, targets, members, generators = gather_tensor(mine, 0, group).T.tolist()
        if len(set(targets)) > 1:
            raise ValueError(
                "The ranks of an ensemble group have different targets, so their members forecast different "
                "samples. Use camshaft.Loader, which gives a group the same batch, or EnsembleGather(ranks=1)."
            )
        if len(set(members)) == 1:
            same = "All ranks of an ensemble group made the same members"
            if len(set(generators)) == 1 and training:
                raise ValueError(f"{same}, from the same random state. Attach Seed(n), which gives each rank its own.")
            warn(f"{same}, so they add no spread. Draw the model's noise with member_noise, in eval mode too.")
        return list(sizes)


def _first_member(state: State, known: dict[int, int], members: int) -> int:
    if members not in known and state.layout.ensemble_size > 1:
        mesh = state.layout.mesh
        sizes = gather_tensor(torch.tensor([members], device=state.device), 0, mesh.get_group("ensemble")).tolist()
        known[members] = sum(sizes[: mesh.get_local_rank("ensemble")])
    return known.get(members, 0)
