import json
from collections import Counter, OrderedDict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays, scalar_dtypes

from camshaft import CheckpointError
from camshaft.storage import codec
from camshaft.storage.manifest import Manifest
from camshaft.storage.reading import CheckpointReader, materialize
from camshaft.storage.snapshot import Snapshot
from camshaft.storage.writer import write_tensors

DTYPES = [
    torch.float64,
    torch.float16,
    torch.bfloat16,
    torch.int64,
    torch.uint8,
    torch.bool,
    torch.complex64,
    torch.complex128,
]
shapes = array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=3)
tensors = st.builds(lambda shape, dtype: (torch.randn(shape) * 9).abs().to(dtype).t(), shapes, st.sampled_from(DTYPES))
keys = st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.tuples(st.integers(), st.text())
leaves = (
    keys
    | st.floats()
    | st.complex_numbers()
    | tensors
    | arrays(scalar_dtypes(), shapes)
    | st.sampled_from([torch.int8, torch.device("cuda:1"), torch.Size([2]), Path("a"), np.float32(1.5), Counter("aab")])
    | st.sets(keys)
)
trees = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.lists(inner).map(lambda items: deque(items, 99))
        | st.dictionaries(keys | st.sampled_from(["tensor", "__metadata__", "a/b", "1"]), inner)
        | st.dictionaries(keys, inner).map(OrderedDict)
    ),
    max_leaves=12,
)


def assert_identical(one, other):
    assert type(one) is type(other)
    if isinstance(one, torch.Tensor):
        assert one.dtype == other.dtype and torch.equal(one, other)
    elif isinstance(one, np.ndarray):
        assert (one.dtype, one.shape, one.tobytes()) == (other.dtype, other.shape, other.tobytes())
    elif isinstance(one, dict):
        assert_identical(list(one.items()), list(other.items()))
    elif isinstance(one, list | tuple | deque):
        assert getattr(one, "maxlen", None) == getattr(other, "maxlen", None)
        for pair in zip(one, other, strict=True):
            assert_identical(*pair)
    else:
        assert one == other if isinstance(one, set) else repr(one) == repr(other)


@settings(max_examples=200)
@given(trees)
def test_state_comes_back_from_a_file_as_it_was(tree):
    snapshot = Snapshot(0, {})
    snapshot.add("state", [tree])
    ((name, (stored, metadata)),) = snapshot.files().items()
    json.loads(metadata["camshaft"], parse_constant=pytest.fail)
    write_tensors(Path(name), stored, metadata)
    reader = CheckpointReader(Path(), Manifest(0, "", {}, {}, None, "raw", {name: {}}))
    assert_identical(materialize(reader.tree("state")), [tree])


tags = st.sampled_from(["tensor", "numpy", "dict", "set", "deque", "float", "bytes", "dtype", "device", "size", "eval"])


@settings(max_examples=200)
@given(
    st.recursive(st.integers(-3, 3) | st.text(max_size=2), lambda inner: st.lists(inner) | st.dictionaries(tags, inner))
)
def test_any_json_decodes_or_is_refused_as_damaged(node):
    try:
        decoded = codec.decode(node, lambda reference: torch.zeros(1, dtype=torch.uint8))
    except CheckpointError as error:
        assert "cannot be decoded" in str(error)
    else:
        codec.encode(decoded, lambda tensor, path: None)


def test_state_that_holds_itself():
    loop = []
    loop.append(loop)
    with pytest.raises(CheckpointError, match="holds itself"):
        codec.encode(loop, print)
