"""Which layers AutoTrainer would recompute, and a step that does so for the memory estimate."""

import copy
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from camshaft.steps.train_step import TrainStep


def blocks_to_recompute(model: nn.Module, layers: Sequence[Any] | None) -> list[nn.Module]:
    """Return the modules that `layers` names, directly or by class. By default, return the repeated blocks."""
    classes = tuple(layer for layer in layers or () if isinstance(layer, type))
    return (
        [each for each in model.modules() if isinstance(each, classes) or each in layers]
        if layers
        else _repeated(model)
    )


def _repeated(model: nn.Module) -> list[nn.Module]:
    """Find the classes that are repeated in a `ModuleList` or `Sequential`. Return the largest class's blocks."""
    blocks: list[nn.Module] = []
    for stack in (module for module in model.modules() if isinstance(module, nn.ModuleList | nn.Sequential)):
        # A layer with no children keeps only its input anyway, so recomputing it saves nothing.
        called = [each for each in stack if list(each.children()) and type(each).forward is not nn.Module.forward]
        counts = Counter(map(type, called))
        blocks += [each for each in called if counts[type(each)] > 1]
    sizes: Counter[type] = Counter()
    for block in blocks:
        sizes[type(block)] += sum(parameter.numel() for parameter in block.parameters())
    return [block for kind, _ in sizes.most_common(1) for block in blocks if type(block) is kind]


def recomputing(step: TrainStep, blocks: list[nn.Module]) -> TrainStep:
    """Return a copy of the step that recomputes `blocks` in any copy of the model that it is called with."""
    names = [name for name, module in step.model.named_modules() if module in blocks]

    def forward(model: nn.Module, batch: Any) -> Any:
        if model is step.model:
            return step.forward(model, batch)
        for module in model.modules():
            if hasattr(config := vars(module).get("config"), "use_cache"):
                config.use_cache = False  # type: ignore[union-attr]
        for block in map(model.get_submodule, names):
            vars(block)["forward"] = partial(checkpoint, block.forward, use_reentrant=False)
        return step.forward(model, batch)

    twin = copy.copy(step)
    twin.forward = forward
    return twin
