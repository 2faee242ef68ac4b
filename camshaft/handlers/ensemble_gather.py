"""One ensemble, with its members spread over ranks."""

from typing import Any

import torch
from torch import Tensor, nn

from camshaft import Engine, Events, Handler, Phase, State, on
from camshaft.ensemble import gather_tensor
from camshaft.kit import Attachment, batch_size, check_integer, fingerprint, map_tensors, run_of, warn


class EnsembleGather(Handler):
    """Join the `[batch, members, ...]` predictions of a group of `ranks` (default: all) before the loss.

    It works in training and validation. Attach `GradientSync` or `Shard` too; further groups are
    data-parallel. With `repeat=k`, the model makes one member a call: each sample is repeated k
    times on each rank, and the `[batch * k, ...]` prediction becomes k members.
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

    def on_attach(self, attachment: Attachment) -> None:
        attachment.need_layout(ensemble_size=self.ranks or "all")

    @on(Events.FORWARD_STARTED | Events.VALIDATION_FORWARD_STARTED, phase=Phase.FINISH)
    def repeat_batch(self, engine: Engine) -> None:
        state = run_of(engine).state
        state.batch = self._repeated(state.batch)

    @on(Events.FORWARD_COMPLETED | Events.VALIDATION_FORWARD_COMPLETED, phase=Phase.SYNC)
    def gather(self, engine: Engine) -> None:
        state = run_of(engine).state
        if self.repeat is not None:
            rows = self._samples * self.repeat
            state.target = map_tensors(state.target, lambda t: t[:: self.repeat] if t.ndim and len(t) == rows else t)
        training = engine.last_event_name == Events.FORWARD_COMPLETED
        state.prediction = self._gathered(state, state.prediction, state.target, training)

    @on(Events.ITERATION_STARTED, phase=Phase.SYNC)
    def hook_adopted_model(self, engine: Engine) -> None:
        """Only for this batch, so that nobody copies the model with hooks on it."""
        state = run_of(engine).state
        if run_of(engine).step is not None:
            return
        target = state.batch[1] if isinstance(state.batch, tuple | list) and len(state.batch) == 2 else None

        def gather_output(model: nn.Module, inputs: Any, prediction: Any) -> Tensor:
            return self._gathered(state, prediction, target, training=True)

        state.batch_contexts.callback(state.model.register_forward_pre_hook(lambda _, x: self._repeated(x)).remove)
        state.batch_contexts.callback(state.model.register_forward_hook(gather_output).remove)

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
                raise ValueError(f"{same}, from the same random state. Attach Seed(n), which seeds each rank apart.")
            warn(f"{same}. Draw the model's noise from torch's global generator, in eval mode too.")
        return list(sizes)
