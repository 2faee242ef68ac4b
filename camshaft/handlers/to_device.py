"""Moving the model and each batch."""

from typing import Any

import torch
from torch import Tensor

from camshaft import Engine, Events, Handler, Phase, on
from camshaft.kit import Attachment, Claim, map_leaves, move, resolve_device, run_of, tensors_in


class ToDevice(Handler):
    """Move the model, the loss module and each collated batch to a device, in validation too.

    `dtype` casts floating-point weights and inputs. On CUDA, "cuda" is the local rank's GPU, and
    the next batch is pinned and copied on a side stream while this one trains.
    """

    claims = ("choose the device",)
    reported_metrics = ()

    def __init__(
        self,
        device: str | torch.device = "auto",
        dtype: torch.dtype | None = None,
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise ValueError(f"dtype must be a floating-point torch dtype, such as torch.bfloat16, not {dtype!r}.")
        self.device = resolve_device(device)
        self.dtype = dtype
        self._side_stream: torch.cuda.Stream | None = None
        self._ahead: tuple[Any, Any] | None = None

    def on_attach(self, attachment: Attachment) -> None:
        attachment.need_layout(device=self.device)
        attachment.need_data(read_ahead=self.device.type == "cuda")

    @on(Events.STARTED, phase=Phase.PLACE)
    def move_model(self, engine: Engine) -> None:
        run, self._ahead = run_of(engine), None
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            self._side_stream = torch.cuda.Stream(self.device)
        for module in run.modules:
            # Sharding moves the model a layer at a time, so that it need never fit the device whole.
            stays = module is run.state.model and run.claimant(Claim.PLACE_MODEL) is not None
            if not stays or self.dtype is not None:
                module.to(None if stays else self.device, self.dtype)
        for optimizer in run.state.optimizers:
            if optimizer.state:  # loading casts an optimizer's state to its parameters
                optimizer.load_state_dict(optimizer.state_dict())

    @on(Events.ITERATION_STARTED | Events.VALIDATION_BATCH_READ, phase=Phase.PLACE)
    def move_batch(self, engine: Engine) -> None:
        state = run_of(engine).state
        if self._side_stream is not None and self._ahead is not None and self._ahead[0] is state.batch:
            (_, state.batch), self._ahead = self._ahead, None
            stream = torch.cuda.current_stream(self.device)
            stream.wait_stream(self._side_stream)
            for tensor in tensors_in(state.batch):
                if tensor.is_cuda:
                    tensor.record_stream(stream)  # or the side stream could reuse its memory too early
        else:
            state.batch = move(state.batch, self.device, self.dtype)

    @on(Events.ITERATION_STARTED, phase=Phase.FINISH)
    def copy_ahead(self, engine: Engine) -> None:
        if self._side_stream is None:
            return
        upcoming = run_of(engine).upcoming_batch
        # An object that moves itself hides its tensors from record_stream, and what is on
        # the device already may still be being computed on the main stream.
        if upcoming is not None and _is_plainly_on_host(upcoming):
            with torch.cuda.stream(self._side_stream):
                self._ahead = upcoming, move(upcoming, self.device, self.dtype)


def _is_plainly_on_host(batch: Any) -> bool:
    """Whether all that would move are tensors that are still on the host."""
    leaves: list[Any] = []
    map_leaves(batch, lambda leaf: leaves.append(leaf) or leaf)  # type: ignore[func-returns-value]
    return all(leaf.is_cpu if isinstance(leaf, Tensor) else not hasattr(leaf, "to") for leaf in leaves)
