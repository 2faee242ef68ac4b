import pytest

from camshaft.common import buckets
from tests.distributed.harness import free_port
from tests.storage.stores import use_endpoint


@pytest.fixture
def memory_store(monkeypatch):
    """Every URL leads to one store in memory."""
    use_endpoint(monkeypatch, free_port())
    store = buckets.library().store.MemoryStore()
    monkeypatch.setattr(buckets, "_store", lambda *_: store)
