"""What keeping replicas equal takes, whether they are whole or sharded."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from camshaft import Engine, Events, Handler, Phase, State, on
from camshaft.kit import (
    Attachment,
    Claim,
    Run,
    average_over_ranks,
    check_choice,
    check_positive,
    copy_from_first_rank,
    derive_seed,
    fingerprint,
    gather_json,
    is_distributed,
    local_part,
    preserved_randomness,
    run_of,
    same_on_all_ranks,
    warn,
)

_NORM_TOLERANCE = 1e-6
DEFAULT_TIMEOUT = 1800.0


class Replicas(Handler):
    """The base of `GradientSync` and `Shard`."""

    claims = (Claim.SYNC_GRADIENTS,)

    def __init__(self, *, uneven: str, broadcast_buffers: bool, check: bool, timeout: float, name: str | None) -> None:
        super().__init__(name=name)
        check_choice("uneven", uneven, ("fill", "stop"))
        check_positive("timeout", timeout)
        self.uneven = uneven
        self.broadcast_buffers = broadcast_buffers
        self.check = check
        self.timeout = timeout
        self._compared = False
        self._undo_filler = ExitStack()

    def on_attach(self, attachment: Attachment) -> None:
        if is_distributed(attachment.run.state.model):
            raise ValueError(f"The model is in DDP or FSDP already. Pass the bare model, or leave {self.name} out.")
        if self.broadcast_buffers:
            attachment.claim(Claim.SYNC_BUFFERS)
        attachment.need_data(uneven=self.uneven)
        attachment.need_layout(timeout=self.timeout)

    @on(Events.ITERATION_STARTED, phase=Phase.SYNC)
    def before_batch(self, engine: Engine) -> None:
        state = run_of(engine).state
        if not self._compared and state.layout.data_size > 1:
            self._compared = True
            _warn_if_same_batches(state)
        if state.filler:
            self._undo_filler.enter_context(preserved_randomness(state.device))
            for buffer in _buffers_of(run_of(engine)):
                self._undo_filler.callback(buffer.data.copy_, buffer.clone())

    @on(Events.ITERATION_COMPLETED, phase=Phase.SYNC)
    def after_batch(self, engine: Engine) -> None:
        state = run_of(engine).state
        if state.filler:
            self._undo_filler.close()
        # After the window and not before the next, so that validation and a save see one model.
        if self.broadcast_buffers and state.layout.world_size > 1 and not state.window.is_open:
            copy_from_first_rank(state.layout, _buffers_of(run_of(engine)))

    # Twice, since clipping would hide an earlier difference, and users' listeners come after it.
    # The first is before GUARD, where a rank whose own gradients are not finite would raise alone.
    @on(Events.GRADIENTS_READY, phase=Phase.NORMALIZE)
    @on(Events.GRADIENTS_READY, phase=Phase.AGREE)
    @same_on_all_ranks
    def compare_norms(self, engine: Engine) -> None:
        state = run_of(engine).state
        if not self.check or state.layout.world_size == 1:
            return
        norms = torch.tensor(gather_json(state.layout, float(state.window.gradient_norm())), dtype=torch.float64)
        if norms.isfinite().any() and not norms.max() - norms.min() <= _NORM_TOLERANCE:
            raise RuntimeError(
                f"The ranks' gradient norms differ at step {state.next_step}: {norms.tolist()}. Something changes "
                "the gradients on some ranks only, or a device is faulty."
            )


def _buffers_of(run: Run) -> list[Tensor]:
    return [buffer for module in run.modules for buffer in module.buffers()]


def start_equal(run: Run) -> None:
    """Give every rank the first one's weights, however each initialised its own."""
    tensors = [tensor for module in run.modules for tensor in (*module.parameters(), *module.buffers())]
    shapes = [[list(tensor.shape), tensor.requires_grad] for tensor in tensors]
    if len(set(gather_json(run.state.layout, derive_seed(shapes)))) > 1:
        raise ValueError(
            "The ranks have built different models. Each needs the same shapes, with the same parts frozen."
        )
    copy_from_first_rank(run.state.layout, [t for t in tensors if not isinstance(t, DTensor)])


def average_gradients(state: State, parameters: Iterable[Tensor]) -> None:
    """For what neither DDP nor FSDP looks after. It comes after the backward pass, so with no overlap."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if not trained:
        return
    layout = state.layout
    groups = [None] if layout.tensor_size == 1 else [layout.weight_mesh.get_group(d) for d in ("shard", "replicate")]
    for parameter in trained:
        if parameter.grad is not None and parameter.grad.is_sparse:
            raise ValueError("Sparse gradients can be synchronised only with a TrainStep and GradientSync.")
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in trained]
    # A parameter that no rank used must keep no gradient, or weight decay would move it.
    used = torch.tensor([p.grad is not None for p in trained], dtype=gradients[0].real.dtype)
    used = used.to(state.device, non_blocking=True)
    for group in [group for group in groups if dist.get_world_size(group) > 1]:
        average_over_ranks([*map(local_part, gradients), used], group)
    for index, parameter in enumerate(trained):
        if parameter.grad is None and used[index]:
            parameter.grad = gradients[index]


def _warn_if_same_batches(state: State) -> None:
    layout = state.layout
    marks: list[Any] = gather_json(layout, None if state.filler else fingerprint(state.batch))
    by_data_rank = [mark for mark in marks[:: layout.world_size // layout.data_size] if mark is not None]
    if len(set(by_data_rank)) < len(by_data_rank):
        warn(
            "Data-parallel ranks are reading the same batches, so the extra ranks add nothing. "
            "Use camshaft.Loader or a DistributedSampler."
        )
