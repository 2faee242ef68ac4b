"""What AutoTrainer assumes of the task, the optimizer and the batches."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

from camshaft.core.passes import Forward
from camshaft.data import randomness
from camshaft.data.batches import map_tensors
from camshaft.data.loader import Dealer, Loader


def forward_for(loss_fn: Any, forward: Forward | None = None) -> Forward:
    function = getattr(loss_fn, "func", loss_fn)  # unwrap a functools.partial
    wants_classes_second = isinstance(loss_fn, nn.CrossEntropyLoss) or function is nn.functional.cross_entropy

    def with_logits(model: nn.Module, batch: Any) -> tuple[Any, Any]:
        output, labels = (forward or _call_on_inputs)(model, batch)
        logits: Any = output if isinstance(output, Tensor) else getattr(output, "logits", output)
        if wants_classes_second and _are_tokens(logits, labels):
            return logits.flatten(0, 1), labels.flatten()
        return logits, labels

    return with_logits


def _call_on_inputs(model: nn.Module, batch: Any) -> tuple[Any, Any]:
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise TypeError(
            f"AutoTrainer takes batches of (input_ids, labels), and this {type(batch).__name__} is not such a pair. "
            "For other batches, pass forward=lambda model, batch: (prediction, target). If the model computes its "
            "own loss, pass loss=None."
        )
    return model(batch[0]), batch[1]


def _are_tokens(logits: Any, labels: Any) -> bool:
    tensors = isinstance(logits, Tensor) and isinstance(labels, Tensor)
    return tensors and logits.ndim == 3 and logits.shape[:2] == labels.shape


def build_optimizer(kind: Any, modules: list[nn.Module], learning_rate: float, weight_decay: float) -> Optimizer:
    if not (isinstance(kind, type) and issubclass(kind, Optimizer)):
        raise TypeError(f"optimizer must be a torch optimizer or its class, such as torch.optim.AdamW, not {kind!r}.")
    trained = list(dict.fromkeys(p for module in modules for p in module.parameters() if p.requires_grad))
    if not trained:
        raise ValueError("The model has no trainable parameter. Unfreeze some.")
    accepted = inspect.signature(kind).parameters
    options: dict[str, Any] = {"lr": learning_rate}
    sparse = any(getattr(part, "sparse", False) is True for module in modules for part in module.modules())
    # Adagrad's fused kernel is for CPUs only.
    if (
        "fused" in accepted
        and kind is not torch.optim.Adagrad
        and not sparse
        and all(map(torch.is_floating_point, trained))
    ):
        options["fused"] = True
    if "weight_decay" in accepted:
        options["weight_decay"] = weight_decay
    elif weight_decay:
        raise ValueError(f"{kind.__name__} has no weight decay. Leave weight_decay at 0, or use AdamW.")
    groups: list[dict[str, Any]] = [{"params": trained}]
    if weight_decay:
        groups = [
            {"params": [parameter for parameter in trained if parameter.ndim >= 2]},
            {"params": [parameter for parameter in trained if parameter.ndim < 2], "weight_decay": 0.0},
        ]
    return kind([group for group in groups if group["params"]], **options)


def sample_batch(data: Any, context_length: int, *, stretch: bool, most: int | None = None) -> tuple[Any, str]:
    """A batch of the right shapes, made without disturbing the data, and a sentence on where it came from.

    With `stretch`, token tensors get the length `context_length`, since later batches may be longer.
    `most` is the largest share of an update that a rank can get from a `Loader`.
    """
    batch = _peek(data, most)
    if batch is None:
        tokens = torch.zeros(getattr(data, "batch_size", None) or 1, context_length, dtype=torch.long)
        note = f"The data cannot be read ahead, so the estimate assumes batches of {tuple(tokens.shape)} tokens."
        return (tokens, tokens), note
    which = "longest" if isinstance(data, Loader) and data.lengths is not None else "first"
    if not stretch:
        return batch, f"Activations are for the shapes of the {which} batch."

    def lengthened(tensor: Tensor) -> Tensor:
        tokens = tensor.ndim == 2 and not tensor.is_floating_point()
        return tensor.new_zeros(len(tensor), max(context_length, tensor.shape[1])) if tokens else tensor

    note = f"Activations are for the {which} batch, with at least {context_length} tokens a row."
    return map_tensors(batch, lengthened), note


def _peek(data: Any, most: int | None) -> Any:
    if isinstance(data, list | tuple):
        return data[0] if data else None
    if isinstance(data, Loader) and len(data.dataset):
        return Dealer(data).any_batch(most)
    if isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset) and data.batch_size and len(data):
        with randomness.preserved_randomness():
            return data.collate_fn([data.dataset[0]] * data.batch_size)
    return None
