"""Parameter groups that a run has added to its optimizer, as it does when it unfreezes a part."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from camshaft.common.optimizers import parameters_of
from camshaft.storage.optimizers import kind_of
from camshaft.storage.reading import materialize


@contextmanager
def groups_added_again(optimizer: Optimizer, saved: dict[str, Any], names: Mapping[Tensor, str]) -> Iterator[None]:
    """Add the groups that the saved run had added. Meanwhile a listener that adds one of them again does nothing."""
    by_name, held = {name: parameter for parameter, name in names.items()}, set(parameters_of([optimizer]))
    same_kind, added = saved["type"] == kind_of(optimizer), []
    for group in saved["groups"][len(saved["chosen"]) :]:
        if all(name in by_name and by_name[name] not in held for name in group["params"]):
            options = materialize({key: value for key, value in group.items() if key in optimizer.defaults})
            options["lr"] = materialize(group.get("initial_lr", options.get("lr")))
            parameters = [by_name[name] for name in group["params"]]
            named = "param_names" in optimizer.param_groups[0]
            listed = (
                list(zip(group.get("param_names", group["params"]), parameters, strict=True)) if named else parameters
            )
            optimizer.add_param_group({**(options if same_kind else {}), "params": listed})
            added.append(set(parameters))
    if not added:
        yield
        return
    add = optimizer.add_param_group

    def add_unless_restored(param_group: dict[str, Any]) -> None:
        given = param_group["params"]
        given = [given] if isinstance(given, Tensor) else list(given)
        if {each[1] if isinstance(each, tuple) else each for each in given} not in added:
            add({**param_group, "params": given})

    vars(optimizer)["add_param_group"] = add_unless_restored
    try:
        yield
    finally:
        del vars(optimizer)["add_param_group"]
