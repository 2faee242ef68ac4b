"""The one grid of ranks, data x ensemble x tensor, that handlers and `Loader` read."""

from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from camshaft.distributed.host import HostGroup
from camshaft.distributed.launch import launch, made_once, timed_groups

DEFAULT_TIMEOUT = 1800.0


@dataclass(frozen=True)
class Layout:
    """Where this rank stands. Tensor-parallel peers are neighbours, then ensemble peers.

    A *replica* is one copy of the model: all its tensor-parallel peers together.
    """

    rank: int = 0
    world_size: int = 1
    ensemble_size: int = 1
    tensor_size: int = 1
    #: How many replicas share one set of sharded weights; None is all of them.
    shard_size: int | None = None
    device_type: str = "cpu"
    timeout: float = DEFAULT_TIMEOUT

    def __post_init__(self) -> None:
        if self.world_size % (self.ensemble_size * self.tensor_size):
            raise ValueError(
                f"{self.world_size} ranks cannot form ensemble groups of {self.ensemble_size} with tensor "
                f"groups of {self.tensor_size}. Launch a multiple of {self.ensemble_size * self.tensor_size}."
            )
        if self.replicas % (self.shard_size or 1):
            raise ValueError(
                f"{self.replicas} replicas of the model cannot form shard groups of {self.shard_size}. "
                f"Give Shard a hybrid size that divides {self.replicas}."
            )

    @property
    def replicas(self) -> int:
        return self.world_size // self.tensor_size

    @property
    def replica(self) -> int:
        return self.rank // self.tensor_size

    @property
    def data_size(self) -> int:
        return self.replicas // self.ensemble_size

    @property
    def data_rank(self) -> int:
        return self.replica // self.ensemble_size

    @property
    def mesh(self) -> DeviceMesh:
        """The grid as torch's mesh, with the dimensions `data`, `ensemble` and `tensor`."""
        return self._view(data=self.data_size, ensemble=self.ensemble_size, tensor=self.tensor_size)

    @property
    def weight_mesh(self) -> DeviceMesh:
        """The same grid as the weights see it: `replicate`, `shard` and `tensor`."""
        shards = self.shard_size or self.replicas
        return self._view(replicate=self.replicas // shards, shard=shards, tensor=self.tensor_size)

    def _view(self, **sizes: int) -> DeviceMesh:
        shape, names = tuple(sizes.values()), tuple(sizes)

        def make() -> DeviceMesh:
            mesh = init_device_mesh(self.device_type, shape, mesh_dim_names=names)
            for group in mesh.get_all_groups():
                group.set_timeout(timedelta(seconds=self.timeout))
                timed_groups().append(group)
            return mesh

        return made_once((self.device_type, shape, names), make)

    def host(self, purpose: str = "control") -> HostGroup:
        """All ranks on the host. Talking through it never waits for a device's queue."""
        return made_once((purpose, self.timeout), lambda: HostGroup(timedelta(seconds=self.timeout)))

    def host_group(self, purpose: str = "control") -> dist.ProcessGroup:
        """The same as a process group of gloo, which connects two ranks when they first talk."""
        return self.host(purpose).group


_current: Layout | None = None


def current_layout() -> Layout:
    """The layout of the latest run; before any, every launched rank counts as data-parallel."""
    place = launch()
    if _current is not None and _current.world_size == place.world_size:
        return _current
    return Layout(place.rank, place.world_size)


def set_current_layout(layout: Layout) -> None:
    global _current
    _current = layout
