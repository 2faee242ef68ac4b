"""Checking that a factory builds the model that is trained, or one of several that are."""

import sys
import warnings
from collections import defaultdict
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from camshaft.common.models import plain_key
from camshaft.kit import preserved_randomness, unwrapped


class Fit(NamedTuple):
    #: The trained module that the factory's model stands for, and what its keys begin with in a checkpoint.
    trained: nn.Module
    prefix: str
    #: By the key in the factory's model: all of a tied weight's keys in a checkpoint.
    ties: dict[str, list[str]]
    #: The modules that define the classes of the factory's model.
    modules: set[str]


def fit(name: str, source: str, model: nn.Module, device: torch.device) -> Fit:
    """Build the model from the very code that will be logged, and compare its weights with the trained ones."""
    built, chosen = _one_model(_build(name, source, device))
    whole = unwrapped(model)
    is_container = type(whole).forward is nn.Module.forward and isinstance(whole, nn.ModuleDict | nn.ModuleList)
    parts = {f"{key}.": part for key, part in whole.named_children()} if is_container else {"": model}
    if chosen is not None and is_container:
        if f"{chosen}." not in parts:
            raise ValueError(f"model_factory returns {chosen!r}, but the run trains {_listed(parts)}.")
        parts = {f"{chosen}.": parts[f"{chosen}."]}
    problems = {prefix: _difference(built.state_dict(keep_vars=True), _weights(part)) for prefix, part in parts.items()}
    fitting = [prefix for prefix, problem in problems.items() if problem is None]
    if not fitting:
        why = "; ".join(f"{f'against {at[:-1]}, ' if at else ''}{problem}" for at, problem in problems.items())
        raise ValueError(f"model_factory's model does not fit the trained one: {why}. Build the same model in both.")
    prefix, *others = fitting
    if others:
        raise ValueError(
            f"model_factory's model fits {_listed(fitting)} alike. Say which it is, by returning "
            f"{{{prefix[:-1]!r}: model}}."
        )
    trained = parts[prefix]
    if is_container:  # a part that is wrapped in DDP has that in its keys
        prefix = next(plain_key(f"{key}.") for key, each in whole.named_modules() if each is unwrapped(trained))
    groups = [group for group in _tied(_weights(whole)) if len(group) > 1]
    ties = {key.removeprefix(prefix): group for group in groups for key in group if key.startswith(prefix)}
    return Fit(trained, prefix, ties, {type(each).__module__ for each in built.modules()} - {name})


def _build(name: str, source: str, device: torch.device) -> Any:
    module = sys.modules[name] = ModuleType(name)  # a dataclass looks its module up
    try:
        with preserved_randomness(device), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            exec(compile(source, "<model_factory>", "exec"), vars(module))
            try:
                with torch.device("meta"):  # which takes neither time nor memory, but not every model allows it
                    return module.build_the_model()
            except Exception:
                return module.build_the_model()
    except Exception as error:
        raise ValueError(
            f"model_factory raised {type(error).__name__}: {error}. It must build the model when it is called with "
            "no arguments. To give it some, pass functools.partial(build_model, width=64)."
        ) from error
    finally:
        del sys.modules[name]


def _one_model(built: Any) -> tuple[nn.Module, str | None]:
    name = None
    if isinstance(built, Mapping) or type(built) is nn.ModuleDict:
        if len(built) != 1:
            raise ValueError(
                f"model_factory returns {len(built)} models, but MLflow predicts with one. Return only that one. "
                "The logged weights still hold all of them."
            )
        [(name, built)] = built.items()
    if not isinstance(built, nn.Module):
        raise TypeError(f"model_factory must return a torch.nn.Module, not a {type(built).__name__}.")
    return built, name


def _weights(model: nn.Module) -> dict[str, Any]:
    return {plain_key(key): value for key, value in unwrapped(model).state_dict(keep_vars=True).items()}


def _difference(built: dict[str, Any], trained: dict[str, Any]) -> str | None:
    if missing := [key for key in trained if key not in built]:
        return f"it lacks {missing[0]}"
    for key, value in built.items():
        if key not in trained:
            return f"it has {key} too"
        if not is_lazy(value) and (type(value) not in (Tensor, nn.Parameter) or value.layout != torch.strided):
            return f"its {key} is no plain, dense tensor, so safetensors cannot hold that"
        if is_lazy(value) or is_lazy(trained[key]):
            continue
        if value.shape != trained[key].shape:
            return f"its {key} has the shape {tuple(value.shape)}, and not {tuple(trained[key].shape)}"
        if value.dtype != trained[key].dtype and torch.float64 in (value.dtype, trained[key].dtype):
            return f"its {key} is of {value.dtype}, and not of {trained[key].dtype}"
    together = {key: group for group in _tied(trained) for key in group}
    untied = [(first, key) for first, *others in _tied(built) for key in others if key not in together[first]]
    return "it ties {} to {}, which are trained apart".format(*untied[0]) if untied else None


def _tied(weights: dict[str, Any]) -> list[list[str]]:
    groups = defaultdict(list)
    for key, value in weights.items():
        has_memory = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and value.data_ptr()
        groups[(value.data_ptr(), value.shape, value.stride()) if has_memory else id(value)].append(key)
    return list(groups.values())


def _listed(prefixes: Any) -> str:
    return " and ".join(repr(prefix[:-1]) for prefix in prefixes)
