"""From what a loss function returns to an objective, its count, and the means to report."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from camshaft.distributed.collectives import gather_json
from camshaft.distributed.layout import Layout
from camshaft.losses.absence import without_term
from camshaft.losses.counting import Counter
from camshaft.losses.loss import Loss, as_it_is_now, on_host, scalar
from camshaft.losses.means import Means, Number

Counts = dict[str, float]


class Stated(NamedTuple):
    """What `counts=` says: of this batch, and in training of the whole window on all ranks."""

    batch: Counts
    window: Counts | None = None


def stated_counts(counts: Any) -> Counts:
    """Check what a `counts=` function has returned."""
    named = counts if isinstance(counts, Mapping) else {"loss": counts}
    try:
        return {str(name): float(on_host(count)) for name, count in named.items()}
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"counts must return a number of at least 0, or a dict of them, not {counts!r}.") from error


def count_window(counts: Any, batches: list[tuple[Any, bool]], layout: Layout) -> list[Stated]:
    """Count each of a window's batches, given with whether it is a filler, and all ranks' together. Collective."""
    own = [stated_counts(counts(batch)) for batch, _ in batches]
    real = [each for each, (_, filler) in zip(own, batches, strict=True) if not filler]
    totals: Counts = {}
    for each in (each for of_rank in gather_json(layout, real) for each in of_rank):
        for name, count in each.items():
            totals[name] = totals.get(name, 0.0) + count
    return [Stated(each, None if filler else totals) for each, (_, filler) in zip(own, batches, strict=True)]


def as_loss(result: Any) -> Loss | dict[str, Tensor]:
    """One mean, or several that are to be summed."""
    if not isinstance(result, Tensor | Loss):
        if not isinstance(result, Mapping):
            result = Loss(result)
        elif not result:
            raise ValueError("The loss is an empty dict. Return at least one mean.")
        elif "loss" not in result:
            return {str(name): scalar(value, f"The loss's term {name!r}") for name, value in result.items()}
        else:
            terms = {k: v for k, v in result.items() if k != "loss" and isinstance(v, Tensor) and v.ndim == 0}
            result = Loss(result["loss"])
            result.terms = terms
    loss = result if isinstance(result, Loss) else Loss(result)
    loss.value = scalar(loss.value, "The loss")
    return loss


def read_loss(result: Any, counter: Counter, stated: Stated | None, *about: Any, training: bool) -> tuple[Loss, Means]:
    """Return the loss with its count, and what to report. `about` is the loss function, the target and the batch."""
    is_scalar = type(result) is Tensor and not result.ndim
    loss, means = Loss(result) if is_scalar else as_loss(result), Means()
    if isinstance(loss, dict):
        return _read_terms(loss, means, counter, stated, about, training), means
    if stated is not None:
        _check_names(["loss"], stated.batch)
        loss.count = stated.batch["loss"]
    elif loss.count is None:
        (loss.count,) = counter.count([loss.value], *about, as_one=True)
    else:
        loss.count = on_host(loss.count)
    values: dict[str, Any] = {"loss": loss.value.detach()}
    for name, term in loss.terms.items():
        values[name] = as_it_is_now(scalar(term, f"The term {name!r}")) if isinstance(term, Tensor) else term
    means.add(values, loss.count)
    return loss, means


def _read_terms(
    terms: dict[str, Tensor], means: Means, counter: Counter, stated: Stated | None, about: Any, training: bool
) -> Loss:
    counts: dict[str, Number]
    if stated is None:
        counts = dict(zip(terms, counter.count(list(terms.values()), *about, as_one=training), strict=True))
    else:
        _check_names(list(terms), stated.batch)
        counts = {name: stated.batch[name] for name in terms}
    for name, term in terms.items():
        means.add({name: as_it_is_now(term)}, counts[name], part_of="loss")
    count: Any = sum(counts.values())
    present = {name: term for name, term in terms.items() if isinstance(counts[name], Tensor) or counts[name]}
    if stated is not None and stated.window is not None:
        # The batch gets the weight count / total, and each term needs its own count / its own total.
        total = sum(stated.window.values())
        present = {
            name: term * (counts[name] * total / (stated.window[name] * count)) for name, term in present.items()
        }
    addends = [
        torch.where(own > 0, term, 0) if isinstance(own := counts[name], Tensor) else term
        for name, term in present.items()
    ]
    for term in (term for name, term in terms.items() if name not in present):
        addends.append(without_term(term, present.values()) if training and present else torch.nan_to_num(term) * 0)
    loss = Loss(sum(addends[1:], addends[0]), count)
    loss.terms = dict(terms)
    return loss


def _check_names(terms: list[str], counts: Counts) -> None:
    if {name for name in counts if counts[name] or name in terms} != set(terms):
        raise ValueError(
            f"The function given as counts names {sorted(counts)}, but the loss has {sorted(terms)}. "
            "Give one count for each mean of the loss, under the same name."
        )
