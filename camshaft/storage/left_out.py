"""Weights that a checkpoint leaves out, and knows by their fingerprints."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from camshaft.common.checksum import checksum
from camshaft.distributed import shards
from camshaft.storage.errors import Damaged
from camshaft.storage.subclasses import is_wrapper, plain_parts

#: The key that marks a dict as such a weight, and the key of an exported file's metadata that lists them.
MARK, METADATA = "<left out>", "camshaft.left_out"


class LeftOut(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    fingerprint: int

    def as_dict(self) -> dict[str, Any]:
        return {MARK: [list(self.shape), self.dtype, self.fingerprint]}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "LeftOut":
        shape, dtype, fingerprint = fields[MARK]
        if not isinstance(vars(torch).get(dtype), torch.dtype):
            raise ValueError("The entry of a weight that was left out has no valid dtype.")
        return cls(tuple(shape), dtype, int(fingerprint))


def left_out_of(stored: Mapping[str, Any]) -> dict[str, LeftOut]:
    return {key: value for key, value in stored.items() if isinstance(value, LeftOut)}


def as_metadata(left_out: Mapping[str, LeftOut]) -> dict[str, str]:
    return {METADATA: json.dumps({key: each.as_dict() for key, each in left_out.items()})} if left_out else {}


def from_metadata(metadata: Mapping[str, str] | None) -> dict[str, LeftOut]:
    try:
        return {key: LeftOut.from_dict(each) for key, each in json.loads((metadata or {}).get(METADATA, "{}")).items()}
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise Damaged(f"The file's list of weights that are left out cannot be read: {error!r}") from error


def describe(tensors: Mapping[str, Tensor]) -> dict[str, LeftOut]:
    """Collective, if any tensor is sharded."""
    return {
        name: LeftOut(tuple(tensors[name].shape), str(tensors[name].dtype).removeprefix("torch."), fingerprint)
        for name, fingerprint in _fingerprints(tensors, {}).items()
    }


def differing(tensors: Mapping[str, Any], left_out: Mapping[str, LeftOut]) -> list[str]:
    """The keys under which `tensors` has other values than were left out. Collective, if any is sharded.

    A tensor is first rounded to the type that the run had it in.
    """
    own = {key: each for key in left_out if isinstance(each := tensors.get(key), Tensor) and not each.is_meta}
    found = _fingerprints(own, {key: getattr(torch, left_out[key].dtype) for key in own})
    return [key for key in own if found[key] != left_out[key].fingerprint]


def _fingerprints(tensors: Mapping[str, Tensor], rounded_to: Mapping[str, torch.dtype]) -> dict[str, int]:
    """Return the tensors' fingerprints, which are the same however a tensor is sharded."""
    alike: dict[Any, list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        alike[tensor.device, shards.cutting_groups(tensor)].append(name)
    found: dict[str, int] = {}
    for (_, groups), names in alike.items():
        sums = torch.stack([_own_sum(tensors[name], rounded_to.get(name)) for name in names])
        halves = torch.stack([sums >> 32, sums & 0xFFFFFFFF], 1)  # so that no back end's sum overflows
        for group in groups:
            halves = halves.to(tensors[names[0]].device_mesh.device_type)  # type: ignore[attr-defined]
            dist.all_reduce(halves, group=group)
        found |= {name: ((high << 32) + low) % 2**64 for name, (high, low) in zip(names, halves.tolist(), strict=True)}
    return {name: found[name] for name in tensors}


def _own_sum(tensor: Tensor, rounded_to: torch.dtype | None) -> Tensor:
    if isinstance(tensor, DTensor):
        box = shards.local_box(tensor)
        piece = plain_parts(tensor)[0].reshape([stop - start for start, stop in box])
        return checksum(piece, [start for start, _ in box], rounded_to)
    if is_wrapper(tensor):
        return checksum(torch.stack([checksum(part).to(tensor.device) for part in plain_parts(tensor)]))
    return checksum(tensor, (), rounded_to)
