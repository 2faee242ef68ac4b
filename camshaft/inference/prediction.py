"""A model's outputs for a set of data."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DistributedSampler, RandomSampler

from camshaft import Handler, Loader, State
from camshaft.data.shares import Share, check_data, share_of
from camshaft.handlers.validate.exchange import Exchange
from camshaft.handlers.validate.packing import Packed, Unsendable
from camshaft.kit import Means, Passes, Scored, scored_batches

from .outputs import joined, on_host
from .session import session

_ONCE_EACH = "To predict for some of the samples, make a torch.utils.data.Subset of them, or pass write=."


def predict(
    model: nn.Module,
    data: Iterable[Any],
    *,
    forward: Any = None,
    handlers: Iterable[Handler] = (),
    write: Callable[[list[int], Any], Any] | None = None,
    alone: bool = False,
) -> Any:
    """Return a model's outputs for each sample, in the data's order.

    The outputs are on the host, in the dtype that the model gave them. The order of a shuffled loader is that of its
    dataset. On several ranks, every rank must make the call, with the same weights. The ranks share the data out, and
    all get the whole result. The model's modes, device and dtype and the random state are left as they were found.
    Work that takes more than ten seconds shows its progress on standard error.

    Args:
        model: The model. It runs in eval mode, under `torch.no_grad()`.
        data: The batches, such as a `Loader`, a `DataLoader`, a list or a stream.
        forward: `forward(model, batch)` returns the batch's outputs. The default calls the model with a tuple's first
            item, with a mapping as keywords, or else with the batch. It may also be a `Forecast`.
        handlers: Handlers that set the model up or act on a validation, such as `ToDevice`, `MixedPrecision`,
            `Seed`, `Shard` and `EnsembleGather`. `Shard`, `TensorParallel` and `Compile` change the model for good.
        write: `write(indices, outputs)` is called for each batch, on the rank that computed it, and no output is
            kept. The indices are a list of the samples' places in the data. The outputs may be of any kind.
        alone: Whether this rank goes through all of the data by itself, and waits for no other rank.

    Returns:
        The outputs of all batches. Tensors and arrays are joined along their first axis, and lists with an item for
        each sample are chained. Dicts, tuples and dataclasses keep their structure. With `write`, the result is None,
        and comes once all ranks have finished.

    Raises:
        TypeError: An argument is of the wrong kind, or an output cannot be sent to the other ranks.
        ValueError: The outputs cannot be joined by sample, the loader would leave samples out (as with `drop_last`),
            a handler acts only on training, or the ranks have different weights.
        RuntimeError: Another rank did not make the call in time.

    Examples:
        >>> import torch
        >>> from camshaft import Loader, predict
        >>> predict(torch.nn.ReLU(), Loader(torch.tensor([3.0, -1.0, 2.0]), 2, shuffle=True))
        tensor([3., 0., 2.])
    """
    check_data(data, "predict")
    _check_loader(data)
    if forward is not None and not callable(forward) and not hasattr(forward, "predict_batch"):
        raise TypeError(f"forward must be a function of the model and a batch, not {forward!r}.")
    if write is not None and not callable(write):
        raise TypeError(f"write must be a function of the indices and the outputs, not {write!r}.")
    call, no_targets = _call_on_inputs if forward is None else forward, torch.empty(0, device="cpu")

    def score_batch(passes: Passes, batch: Any) -> Iterable[tuple[str, Scored]]:
        if hasattr(call, "predict_batch"):
            return [("", Scored(torch.zeros(()), 0, Means(), {"y_pred": call.predict_batch(passes, batch)}))]
        return [("", passes.score(batch, lambda model, batch: (call(model, batch), no_targets), None))]

    with session("predict", model, None, score_batch, handlers, alone) as run:
        layout, kept = run.state.layout, _Kept(run.state)
        # Ensemble and tensor-parallel peers have the same outputs, so the first of each group speaks for it.
        speaks = layout.rank % (layout.world_size // layout.data_size) == 0
        with share_of(data, layout, counted=True) as share:
            if write is None:
                _check_joinable(share, data)
            for _, scored in scored_batches(run, share.batches, work="prediction"):
                indices, outputs = list(next(share.indices)), on_host(scored.output["y_pred"])
                if write is None:
                    kept.add(indices, outputs, speaks=speaks)
                elif speaks:
                    write(indices, outputs)
        return kept.joined() if write is None else None


def _call_on_inputs(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    has_parts = isinstance(batch, tuple | list) and not isinstance(batch, PackedSequence)
    return model(batch[0] if has_parts and not isinstance(batch[0], str) else batch)


def _check_loader(data: Any) -> None:
    if any(getattr(each, "drop_last", False) is True for each in (data, getattr(data, "batch_sampler", None))):
        raise ValueError("With drop_last, some samples would get no prediction. Use a loader without it.")
    if isinstance(data, Loader) and getattr(data, "weights", None) is not None:
        raise ValueError("With weights, some samples would get no prediction. Use a Loader without them.")
    if getattr(data, "batch_sampler", ()) is None:  # a DataLoader that leaves the batching to its sampler or dataset
        for sampler in (data.sampler, getattr(data.sampler, "sampler", None)):
            if isinstance(sampler, RandomSampler) or (isinstance(sampler, DistributedSampler) and sampler.shuffle):
                raise ValueError("With batch_size=None, predict cannot undo a shuffled order. Turn shuffling off.")


def _check_joinable(share: Share, data: Any) -> None:
    if not share.is_ordered:
        raise ValueError(
            "The ranks have different data, so predict has no order in which to join their outputs. Give every rank "
            "the whole data, which predict then shares out, or use camshaft.Loader, or pass write=."
        )
    if share.sampled is not None and hasattr(data.dataset, "__len__") and share.sampled != len(data.dataset):
        raise ValueError(f"The sampler gives {share.sampled} samples of a dataset of {len(data.dataset)}. {_ONCE_EACH}")


class _Kept:
    """This rank's outputs, until all ranks' are joined."""

    def __init__(self, state: State) -> None:
        self._state, self._count = state, 0
        self._first: tuple[int, Any] | None = None
        self._batches: list[Any] = []

    def add(self, indices: list[int], outputs: Any, *, speaks: bool) -> None:
        size, first = self._first = self._first or (len(indices), outputs)
        self._count += 1
        if self._count.bit_count() == 1:  # so that what cannot be joined fails early, and not after hours
            joined([first, outputs], [size, len(indices)])
        if self._state.layout.world_size == 1:
            self._batches.append((indices, outputs))
        elif speaks:
            self._batches.append(_packed(indices, outputs))

    def joined(self) -> Any:
        batches = self._batches if self._state.layout.world_size == 1 else list(self._of_all_ranks())
        batches.sort(key=lambda batch: batch[0][:1])  # in the usual case no sample then has to move
        indices: Sequence[int] = list(itertools.chain.from_iterable(batch[0] for batch in batches))
        order = None
        if indices != list(range(len(indices))):
            places, order = torch.tensor(indices, device="cpu").sort()
            if places.tolist() != list(range(len(indices))):
                raise ValueError(f"The data gives some samples twice, and others never. {_ONCE_EACH}")
        return joined([batch[1] for batch in batches], [len(batch[0]) for batch in batches], order)

    def _of_all_ranks(self) -> Iterator[tuple[list[int], Any]]:
        own, self._batches = self._batches, []
        for batches in Exchange(self._state).gather(own):
            yield from ((indices.tolist(), outputs) for indices, outputs in batches)


def _packed(indices: list[int], outputs: Any) -> Packed:
    try:
        return Packed((torch.tensor(indices, device="cpu"), outputs))
    except Unsendable as error:
        raise TypeError(
            f"{str(error).partition('. ')[0]}, since nothing is pickled. Pass a forward that returns only tensors, "
            "arrays, numbers and text, in lists, tuples, dicts or top-level dataclasses, or pass write=."
        ) from None
