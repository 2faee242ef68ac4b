"""Finding out which of a checkpoint's two sets of weights a watched evaluator has scored."""

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from camshaft.kit import Run, local_part, named_parameters

_ELEMENTS_COMPARED = 16384
_ROUNDINGS = 16


def sample_weights(run: Run) -> dict[str, Tensor]:
    """By name, a sample of each weight for which an average or an optimizer has another value."""
    switching = [each for each in run.state.optimizers if hasattr(each, "eval")]
    switched = {parameter for each in switching for group in each.param_groups for parameter in group["params"]}
    averages = _averages(run)
    if not averages and not switched:
        return {}
    for module in run.state.model.modules():
        if isinstance(module, FSDPModule):  # its outermost weights stay gathered after an evaluation
            module.reshard()
    parameters = named_parameters(run.state.model).items()
    return {name: _sample(each) for name, each in parameters if name in averages or each in switched}


def are_averages(run: Run, seen: dict[str, Tensor]) -> bool | None:
    """True for the weights that `Validate` would see now, False for the model's own, and None for any others."""
    if not seen:
        return True
    own, parameters = sample_weights(run), named_parameters(run.state.model)
    with run.eval_weights() as in_eval_mode:
        switched = set(in_eval_mode)
        validated = {name: _sample(parameters[name]) for name in own}
    validated |= {name: _sample(each).to(own[name]) for name, each in _averages(run).items() if name in own}
    # A tensor that is the same in training and in validation, such as a frozen one, cannot tell the two apart.
    telling = [name for name in own if name in seen and not torch.equal(own[name], validated[name])]
    fitting = {}
    for verdict, weights in ((True, validated), (False, own)):
        gaps = {name: _size(seen[name] - weights[name]) for name in telling}
        # An optimizer's train() undoes its eval() only up to rounding.
        if all(gap <= (parameters[name] in switched) * _rounding(own[name]) for name, gap in gaps.items()):
            fitting[verdict] = sum(gaps.values())
    return min(fitting, key=fitting.__getitem__, default=None)


def _averages(run: Run) -> dict[str, Tensor]:
    return {name: w for each in run.handlers_with("offered_weights") for name, w in each.offered_weights().items()}


def _sample(weight: Tensor) -> Tensor:
    flat = local_part(weight).detach().reshape(-1)
    return flat[:: len(flat) // _ELEMENTS_COMPARED + 1].to("cpu", copy=True)


def _size(values: Tensor) -> float:
    return float(values.abs().double().sum())


def _rounding(values: Tensor) -> float:
    return _ROUNDINGS * torch.finfo(values.dtype).eps * _size(values)
