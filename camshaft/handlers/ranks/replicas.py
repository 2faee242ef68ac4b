"""Keeping the ranks' copies of the model equal, whether they are whole or sharded."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._random import manual_seed

from camshaft import Engine, Events, Handler, Phase, State, on
from camshaft.kit import (
    Attachment,
    Claim,
    Run,
    average_over_ranks,
    check_choice,
    check_flags,
    check_positive,
    copy_from_first_rank,
    derive_seed,
    fingerprint,
    gather_json,
    is_distributed,
    local_part,
    preserved_buffers,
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
    #: With fewer ranks there is nothing to sync. Tests lower it, so that one GPU can drive DDP and FSDP over NCCL.
    _fewest_ranks = 2

    def __init__(self, *, uneven: str, broadcast_buffers: bool, check: bool, timeout: float, name: str | None) -> None:
        super().__init__(name=name)
        check_choice("uneven", uneven, ("fill", "stop"))
        check_positive("timeout", timeout)
        check_flags(broadcast_buffers=broadcast_buffers, check=check)
        self.uneven = uneven
        self.broadcast_buffers = broadcast_buffers
        self.check = check
        self.timeout = timeout
        self._compared = False
        self._undo_filler, self._undo_buffers = ExitStack(), ExitStack()

    def on_attach(self, attachment: Attachment) -> None:
        if is_distributed(attachment.run.state.model):
            raise ValueError(f"The model is in DDP or FSDP already. Pass the bare model, or leave {self.name} out.")
        if self.broadcast_buffers:
            attachment.claim(Claim.SYNC_BUFFERS)
        attachment.need_data(uneven=self.uneven)
        attachment.need_layout(timeout=self.timeout)

    @on(Events.ITERATION_STARTED, phase=Phase.SYNC)
    def _before_batch(self, engine: Engine) -> None:
        state = run_of(engine).state
        if not self._compared and state.layout.data_size > 1:
            self._compared = True
            _warn_if_same_batches(state)
        if state.filler:
            self._undo_filler.enter_context(preserved_randomness(state.device))
            self._undo_filler.enter_context(self._undo_buffers)
            self._undo_buffers.enter_context(self._buffers_kept(run_of(engine)))

    @contextmanager
    def _buffers_kept(self, run: Run) -> Iterator[None]:
        """A saved buffer that the filler is the first to fill stays, so that it can take the first rank's values."""
        parts = [part for module in run.modules for part in module.modules() if self.broadcast_buffers]
        empty = [(part, name) for part in parts for name, buffer in part._buffers.items() if buffer is None]
        with preserved_buffers(*run.modules):
            yield
            filled = [(part, name, getattr(part, name, None)) for part, name in empty]
        for part, name, buffer in filled:
            if buffer is not None and name not in part._non_persistent_buffers_set:
                setattr(part, name, buffer)

    @on(Events.OPTIMIZER_STEPPED | Events.STEP_SKIPPED, phase=Phase.PLACE)
    def _after_passes(self, engine: Engine) -> None:
        """What later listeners do to the buffers, such as undoing a skipped window, must last."""
        self._undo_buffers.close()

    @on(Events.EXCEPTION_RAISED, phase=Phase.SYNC)
    def _undo_after_a_failure(self, engine: Engine, error: BaseException) -> None:
        self._undo_filler.close()

    @on(Events.ITERATION_COMPLETED, phase=Phase.SYNC)
    def _after_batch(self, engine: Engine) -> None:
        state = run_of(engine).state
        if state.filler:
            self._undo_filler.close()
        # After the window and not before the next, so that validation and a save see one model.
        if self.broadcast_buffers and state.layout.world_size > 1 and not state.window.is_open:
            self._share_buffers(run_of(engine))

    def _share_buffers(self, run: Run) -> None:
        """Copy the first rank's persistent buffers. The others are caches, which each rank builds for itself."""
        saved = {name: buffer for name, buffer, persistent in _buffers_of(run) if persistent}
        if not saved:
            return
        if not _alike(run, [buffer.shape for buffer in saved.values()]):
            name = next(name for name, buffer in saved.items() if not _alike(run, buffer.shape))
            raise RuntimeError(
                f"The buffer {name} has other shapes on other ranks, so it cannot be made equal. Register it "
                f"with persistent=False if it is a cache, or pass broadcast_buffers=False to {self.name}."
            )
        copy_from_first_rank(run.state.layout, saved.values())

    # Twice, since clipping would hide an earlier difference, and users' listeners come after it.
    # The first is before GUARD, where a rank whose own gradients are not finite would raise alone.
    @on(Events.GRADIENTS_READY, phase=Phase.NORMALIZE)
    @on(Events.GRADIENTS_READY, phase=Phase.AGREE)
    @same_on_all_ranks
    def _compare_norms(self, engine: Engine) -> None:
        state = run_of(engine).state
        if not self.check or state.layout.world_size == 1:
            return
        norms = torch.tensor(gather_json(state.layout, float(state.window.gradient_norm())), dtype=torch.float64)
        if norms.isfinite().any() and not norms.max() - norms.min() <= _NORM_TOLERANCE:
            raise RuntimeError(
                f"The ranks' gradient norms differ at step {state.next_step}: {norms.tolist()}. Something changes "
                "the gradients on some ranks only, or a device is faulty."
            )


def _buffers_of(run: Run) -> Iterator[tuple[str, Tensor, bool]]:
    """Each buffer's name, the buffer, and whether it is persistent. A sparse buffer comes as its dense pieces."""
    # This runs on every step, and most modules have no buffer.
    for prefix, part in [pair for module in run.modules for pair in module.named_modules() if pair[1]._buffers]:
        for name, buffer in part.named_buffers(recurse=False):
            for label, piece in _pieces(buffer).items():
                yield f"{prefix}.{name}{label}".lstrip("."), piece, name not in part._non_persistent_buffers_set


def _pieces(buffer: Tensor) -> dict[str, Tensor]:
    if buffer.layout == torch.strided:
        return {"": buffer}
    if buffer.is_sparse:
        return {" (indices)": buffer._indices(), " (values)": buffer._values()}
    if buffer.layout in (torch.sparse_csr, torch.sparse_bsr):
        return {" (rows)": buffer.crow_indices(), " (columns)": buffer.col_indices(), " (values)": buffer.values()}
    return {" (rows)": buffer.row_indices(), " (columns)": buffer.ccol_indices(), " (values)": buffer.values()}


def _alike(run: Run, shapes: Any) -> bool:
    return len(set(gather_json(run.state.layout, derive_seed(shapes)))) == 1


def start_equal(run: Run) -> None:
    """Give every rank the first one's weights, however each initialised its own."""
    tensors: list[Tensor] = [parameter for module in run.modules for parameter in module.parameters()]
    tensors += [buffer for _, buffer, persistent in _buffers_of(run) if persistent]
    if not _alike(run, [(tensor.shape, tensor.requires_grad) for tensor in tensors]):
        raise ValueError(
            "The ranks have built different models. Each needs the same shapes, with the same parts frozen."
        )
    unsaved = {name: buffer for name, buffer, persistent in _buffers_of(run) if not persistent}
    shapes = gather_json(run.state.layout, {name: list(buffer.shape) for name, buffer in unsaved.items()})
    tensors += [each for name, each in unsaved.items() if all(own.get(name) == list(each.shape) for own in shapes)]
    tensors = [tensor for tensor in tensors if not isinstance(tensor, DTensor) and not tensor.is_meta]
    on_host = [tensor for tensor in tensors if tensor.is_cpu]
    copy_from_first_rank(run.state.layout, [tensor for tensor in tensors if not tensor.is_cpu])
    if _alike(run, [fingerprint(tensor) for tensor in on_host]):  # as after one seed, or loading one file
        return
    if run.state.device.type == "cpu":
        copy_from_first_rank(run.state.layout, on_host)
        return
    for tensor in on_host:  # one at a time through the device, whose links are far faster than the host's
        staged = tensor.detach().to(run.state.device)
        copy_from_first_rank(run.state.layout, [staged])
        tensor.detach().copy_(staged)


def keep_generators_apart(state: State, mesh: DeviceMesh) -> None:
    """Unless DTensor has been seeded, its first random operation gives all ranks the first one's generator."""
    if mesh.device_type != "cpu":  # on a CPU, DTensor leaves the generator alone
        with preserved_randomness(state.device):
            manual_seed(0, mesh)


def average_gradients(state: State, parameters: Iterable[Tensor]) -> None:
    """Average the gradients that neither DDP nor FSDP reduces. This does not overlap with the backward pass."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if not trained:
        return
    layout = state.layout
    groups = [None] if layout.tensor_size == 1 else [layout.weight_mesh.get_group(d) for d in ("shard", "replicate")]
    for parameter in trained:
        if parameter.grad is not None and parameter.grad.is_sparse:
            raise ValueError(
                "Sparse gradients can be synchronised only with a TrainStep and GradientSync. "
                "Otherwise, build the embedding with sparse=False."
            )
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
