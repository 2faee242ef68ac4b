"""Moving the model and each batch."""

from typing import Any

import torch
from torch import Tensor

from camshaft.core.engine import Engine
from camshaft.core.events import Events, Phase, PrivateEvents
from camshaft.core.handler import Handler, on
from camshaft.core.run import Run, run_of
from camshaft.core.trainee import modules_of
from camshaft.data.batches import is_plainly_on_host, move, tensors_in
from camshaft.data.reader import END
from camshaft.distributed.devices import resolve_device


class ToDevice(Handler):
    """Move the model, the loss module and each collated batch to a device, in validation too.

    `dtype` casts floating-point weights and inputs. On CUDA, "cuda" is the local rank's GPU, and
    the next batch is pinned and copied on a side stream while this one trains.
    """

    claims = ("choose the device",)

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
        self._ahead: tuple[Any, Any, list[tuple[Tensor, Tensor]]] | None = None

    def _wire(self, run: Run) -> None:
        run.wiring.device = self.device
        run.wiring.read_ahead = self.device.type == "cuda"

    @on(Events.STARTED, phase=Phase.PLACE)
    def move_model(self, engine: Engine) -> None:
        state, self._ahead = engine.state, None
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            self._side_stream = torch.cuda.Stream(self.device)
        for module in modules_of(state):
            # Sharding moves the model a layer at a time, so that it need never fit the device whole.
            stays = module is state.model and run_of(engine).wiring.places_model
            if not stays or self.dtype is not None:
                module.to(None if stays else self.device, self.dtype)
        for optimizer in state.optimizers:
            if optimizer.state:  # loading casts an optimizer's state to its parameters
                optimizer.load_state_dict(optimizer.state_dict())

    @on(Events.ITERATION_STARTED | PrivateEvents.VALIDATION_BATCH_READ, phase=Phase.PLACE)
    def move_batch(self, engine: Engine) -> None:
        state = engine.state
        if self._side_stream is not None and self._ahead is not None and self._ahead[0] is state.batch:
            (_, state.batch, moves), self._ahead = self._ahead, None
            stream = torch.cuda.current_stream(self.device)
            stream.wait_stream(self._side_stream)
            for tensor in tensors_in(state.batch):
                if tensor.is_cuda:
                    tensor.record_stream(stream)  # or the side stream could reuse its memory too early
        else:
            state.batch, moves = self._move(state.batch)
        run_of(engine).wiring.counter.remember(moves)

    @on(Events.ITERATION_STARTED, phase=Phase.FINISH)
    def copy_ahead(self, engine: Engine) -> None:
        if self._side_stream is None:
            return
        upcoming = run_of(engine).feed.reader.upcoming
        # An object that moves itself hides its tensors from record_stream, and what is on
        # the device already may still be being computed on the main stream.
        if upcoming is not END and is_plainly_on_host(upcoming):
            with torch.cuda.stream(self._side_stream):
                self._ahead = upcoming, *self._move(upcoming)

    def _move(self, batch: Any) -> tuple[Any, list[tuple[Tensor, Tensor]]]:
        moves: list[tuple[Tensor, Tensor]] = []
        return move(batch, self.device, self.dtype, lambda *pair: moves.append(pair)), moves
