"""Moving the model and each batch."""

from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from camshaft import Engine, Events, Handler, Phase, on
from camshaft.kit import (
    Attachment,
    Claim,
    Run,
    map_tensors,
    move,
    preserved_randomness,
    resolve_device,
    run_of,
    tensors_in,
    warn,
)

from .casting import Originals, cast_module, is_narrow


class ToDevice(Handler):
    """Move the model, the loss module and each collated batch to a device, in validation too.

    In a batch, dicts, lists, named tuples, dataclasses, `PackedSequence` and objects with a `.to` method keep their
    types. Strings, numbers and numpy arrays pass untouched.

    With a 16-bit `dtype`, the loss is computed in float32. The loss and the metrics get the target unrounded, if it is
    a tensor of the batch or a view of one. Complex tensors are not cast, and neither are buffers that look like tables
    of frequencies: those with `freq` in their name, and one-dimensional ones with `persistent=False`.

    The following applies on CUDA. It follows from torch's source, and has not run on a GPU.

    - The next batch's dense tensors are pinned and copied on a side stream while this one trains. Sparse tensors, and
      objects with their own `.to`, are moved when their turn comes.
    - An expanded tensor is made dense before it is pinned. A loader's own `pin_memory=True` raises on such a tensor,
      so leave that option off.
    - cuDNN draws the dropout of an `nn.LSTM`, `nn.GRU` or `nn.RNN` from a generator that cannot be saved. The handler
      has that generator reseeded at each step, which waits for the GPU once. Without `ToDevice`, a resume or a
      validation changes the later masks.

    Args:
        device: "auto", "cpu", "cuda", "mps", or one GPU such as "cuda:1". "cuda" is the GPU of the local rank. "auto"
            is "cuda" if there is a GPU, else "mps" if that is available and there is one process, else "cpu".
        dtype: A type to which floating-point weights and inputs are cast. Tensors inside an object that has its own
            `.to` are not cast. To compute in 16 bits but keep float32 weights, use `MixedPrecision` instead.
        name: The handler's label in messages and params.

    Raises:
        ValueError: The device is unknown or not available, or `dtype` is not a floating-point type.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, TrainStep
        >>> from camshaft.handlers import ToDevice
        >>> model = torch.nn.Linear(4, 1)
        >>> engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss()))
        >>> state = engine.attach(ToDevice("cpu", torch.float64)).run([(torch.ones(2, 4), torch.ones(2, 1))])
        >>> state.device.type, model.weight.dtype
        ('cpu', torch.float64)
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
        self._originals = Originals(dtype) if dtype is not None and is_narrow(dtype) else None
        self._dtype_on_the_way = dtype if self._originals is None else None
        self._side_stream: torch.cuda.Stream | None = None
        #: For a tensor of the next batch: its version when it was copied, and the copy.
        self._ahead: dict[Tensor, tuple[int, Tensor]] = {}
        self._has_rnn_dropout = False

    def on_attach(self, attachment: Attachment) -> None:
        attachment.need_layout(device=self.device)
        attachment.need_data(read_ahead=self.device.type == "cuda")

    @on(Events.STARTED, phase=Phase.PLACE)
    def _move_model(self, engine: Engine) -> None:
        run, self._ahead = run_of(engine), {}
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            self._side_stream = torch.cuda.Stream(self.device)
        for module in run.modules:
            # Sharding moves the model a layer at a time, so that it need never fit the device whole.
            stays = module is run.state.model and run.claimant(Claim.PLACE_MODEL) is not None
            if not stays or self.dtype is not None:
                dtype = None if module is not run.state.model and is_narrow(self.dtype) else self.dtype
                cast_module(module, None if stays else self.device, dtype)
        for optimizer in run.state.optimizers:
            if optimizer.state:  # loading casts an optimizer's state to its parameters
                optimizer.load_state_dict(optimizer.state_dict())
        parts = (part for module in run.modules for part in module.modules())
        self._has_rnn_dropout = any(isinstance(p, nn.RNNBase) and p.dropout and p.num_layers > 1 for p in parts)

    @on(Events.STEP_STARTED, phase=Phase.PLACE)
    def _reseed_rnn_dropout(self, engine: Engine) -> None:
        """cuDNN's generator for RNN dropout cannot be saved, but is reseeded whenever torch's generator is set.

        Setting torch's at every step keeps the masks the same with and without a resume or a validation.
        """
        if self._has_rnn_dropout:
            with preserved_randomness(self.device):
                pass

    @on(Events.ITERATION_STARTED | Events.VALIDATION_BATCH_READ, phase=Phase.PLACE)
    def _move_batch(self, engine: Engine) -> None:
        state = run_of(engine).state
        batch = map_tensors(state.batch, self._take_copy) if self._ahead else state.batch
        state.batch = move(batch, self.device, self._dtype_on_the_way)
        if self._originals is not None:
            state.batch = _with_labels_of(state.batch, self._originals.cast(state.batch), run_of(engine))

    def _take_copy(self, tensor: Tensor) -> Tensor:
        """Return the copy that was made ahead, unless a listener has changed the tensor since."""
        version, copy = self._ahead.pop(tensor, (None, None))
        if copy is None or self._side_stream is None or version != tensor._version:
            return tensor
        stream = torch.cuda.current_stream(self.device)
        stream.wait_stream(self._side_stream)
        copy.record_stream(stream)  # or the side stream could reuse its memory too early
        return copy

    @on(Events.FORWARD_COMPLETED | Events.VALIDATION_FORWARD_COMPLETED, phase=Phase.PLACE)
    def _restore_precision(self, engine: Engine) -> None:
        if self._originals is None:
            return
        state = run_of(engine).state
        state.target = map_tensors(state.target, self._originals.restore)
        if self._originals.has_rounded and any(tensor.dtype == self.dtype for tensor in tensors_in(state.target)):
            warn(
                f"The target was computed from inputs that are cast to {self.dtype}, so it is rounded. Put the "
                "target itself in the batch, or use MixedPrecision in place of ToDevice's dtype."
            )
        pair = state.prediction, state.target
        state.prediction, state.target = map_tensors(pair, lambda t: t.float() if t.dtype == self.dtype else t)

    @on(Events.ITERATION_STARTED, phase=Phase.FINISH)
    def _copy_ahead(self, engine: Engine) -> None:
        if self._side_stream is None:
            return
        tensors = dict.fromkeys(filter(_can_go_ahead, tensors_in(run_of(engine).upcoming_batch)))
        with torch.cuda.stream(self._side_stream):
            self._ahead = {each: (each._version, move(each, self.device, self._dtype_on_the_way)) for each in tensors}


def _with_labels_of(original: Any, cast: Any, run: Run) -> Any:
    """If the model or an adopted step computes the loss itself, the labels must stay uncast."""
    if cast is original:
        return cast
    if isinstance(cast, MutableMapping):
        cast.update({key: original[key] for key in ("label", "labels", "target", "targets") if key in cast})
    elif run.step is None and type(cast) in (tuple, list) and len(cast) == 2:
        return type(cast)([cast[0], original[1]])
    return cast


def _can_go_ahead(tensor: Tensor) -> bool:
    """`record_stream` takes only dense tensors, and one on a device may still be being computed on the main stream."""
    return tensor.is_cpu and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_inference())
