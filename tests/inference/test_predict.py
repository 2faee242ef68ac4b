import json
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from camshaft import Loader, evaluate, predict
from camshaft.handlers import MixedPrecision, ToDevice
from camshaft.handlers.validate.packing import Packed, unpack
from tests.devices import on_each_device
from tests.inference.sources import SOURCES
from tests.support import batched, token_model, token_samples

ROWS = torch.arange(14.0).view(7, 2)


def outputs_of(forward, size=3, **options):
    return predict(nn.Identity(), Loader(ROWS, size, shuffle=True), forward=lambda _, x: forward(x), **options)


@given(st.sampled_from(list(SOURCES)), st.integers(1, 9), st.integers(1, 4))
def test_it_equals_one_call_of_the_model(source, count, size):
    model, samples, written = token_model(dropout=0.5), token_samples(count), {}
    outputs = predict(model, SOURCES[source](samples, size))
    assert (
        predict(
            model, SOURCES[source](samples, size), write=lambda at, rows: written.update(zip(at, rows, strict=True))
        )
        is None
    )
    expected = model.eval()(batched(samples, count)[0][0]).detach()
    torch.testing.assert_close(outputs, expected, rtol=0, atol=1e-14)
    torch.testing.assert_close(written, dict(enumerate(expected)), rtol=0, atol=1e-14)
    assert not outputs.requires_grad


class Pair(NamedTuple):
    first: Any
    second: Any


@dataclass(frozen=True)
class Record:
    rows: Any
    nothing: None = None


@pytest.mark.parametrize("size", [1, 2, 3, 7])
@pytest.mark.parametrize(
    "forward",
    [
        lambda x: {"rows": x, "inner": {"sum": x.sum(1).long()}, "nothing": None},
        lambda x: (x, x + 1),
        lambda x: Pair(x.bfloat16(), x.numpy()),
        lambda x: x[:, :1].squeeze(),
        lambda x: [row[: int(row[0]) % 3] for row in x],
        lambda x: [{"boxes": torch.ones(int(row[0]), 4), "loss": row[1]} for row in x],
        lambda x: x.tolist(),
    ],
)
def test_outputs_keep_their_structure(forward, size):
    outputs, expected = outputs_of(forward, size), forward(ROWS)
    assert type(outputs) is type(expected)
    torch.testing.assert_close(outputs, expected)


def test_records_heads_and_text():
    assert outputs_of(Record).rows.equal(ROWS)
    torch.testing.assert_close(outputs_of(lambda x: [x, -x], 2), [ROWS, -ROWS])
    assert isinstance(outputs_of(lambda x: x.numpy()), np.ndarray)
    words = ["to", "be", "or", "not", "so"]
    for data in Loader(words, 2, shuffle=True), [words[:2], words[2:]], [{"text": words}], [(words, words)]:
        assert predict(Shout(), data) == [word.upper() for word in words]
    named = Loader(list(zip(words, ROWS, strict=False)), 2, shuffle=True)
    assert predict(nn.Identity(), named) == words


@pytest.mark.parametrize("dtype", [str, bytes, object])
def test_an_array_of_class_names_can_be_sent_to_other_ranks(dtype):
    names = np.array([["cat", "heron"], ["", "cat"]], dtype=dtype).T
    packed = Packed(names)
    sent = unpack(json.loads(json.dumps(packed.structure)), packed.data(), torch.device("cpu"))
    assert sent.dtype == names.dtype and sent.tolist() == names.tolist()


def test_an_array_that_cannot_be_sent_is_named_by_its_dtype():
    with pytest.raises(TypeError, match=r"A numpy array of datetime64\[D\] cannot be sent"):
        Packed(np.array(["2020-01-01"], dtype="datetime64[D]"))


class Shout(nn.Module):
    def forward(self, text):
        return [word.upper() for word in text]


def test_a_hugging_face_model_needs_no_forward():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(9, (5, 4))
    data = Loader([{"input_ids": row, "labels": row} for row in tokens], 2, shuffle=True)
    outputs, scores = predict(model, data), evaluate(model, data, metrics={"top": lambda out, _: out.logits.mean()})
    expected = model.eval()(tokens, labels=tokens)
    assert type(outputs) is type(expected) and list(outputs) == ["logits"]
    torch.testing.assert_close(outputs.logits, expected.logits)
    assert scores == pytest.approx({"loss": expected.loss.item(), "top": expected.logits.mean().item()}, abs=1e-6)


def test_mixed_precision_gives_what_autocast_gives():
    model = nn.Linear(2, 3)
    with torch.autocast("cpu", torch.bfloat16):
        expected = model(ROWS)
    torch.testing.assert_close(predict(model, Loader(ROWS, 3), handlers=[MixedPrecision("bf16")]), expected)


def test_a_buffer_that_the_model_fills_again_is_copied():
    buffer = torch.zeros(1, 2)
    assert outputs_of(buffer.copy_, 1).equal(ROWS)


def test_writing_keeps_nothing():
    alive, most = weakref.WeakSet(), []
    outputs_of(lambda x: x + 1, 1, write=lambda _, rows: (alive.add(rows), most.append(len(alive))))
    assert len(most) == 7 and max(most) == 1


def test_batches_of_other_lengths_are_refused_early_and_the_remedy_works():
    data, calls = [torch.ones(2, length) for length in range(1, 9)], []
    with pytest.raises(ValueError, match=r"shape \(2, 1\) in one batch, and \(2, 2\).*list\(output\)"):
        predict(nn.Identity(), data, forward=lambda model, batch: calls.append(1) or batch)
    assert len(calls) == 2
    rows = predict(nn.Identity(), data, forward=lambda model, batch: list(model(batch)))
    assert [len(row) for row in rows] == sorted([*range(1, 9)] * 2)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x: x.mean(), r"output has the shape \(\) for a batch of 3.*use evaluate"),
        (lambda x: {"a": x, "b": (x, x.T)}, r"output\['b'\]\[1\] has the shape \(2, 3\)"),
        (lambda x: ["one"], "has 1 items for a batch of 3"),
        (lambda x: {"memory": Shout()}, r"output\['memory'\] is a Shout"),
        (lambda x: {"a": x} if len(x) == 3 else {"b": x}, r"record of \['[ab]'\] in one batch"),
    ],
)
def test_outputs_that_are_not_by_sample_are_refused(forward, message):
    with pytest.raises(ValueError, match=message):
        outputs_of(forward)


class Deaf(DataLoader):
    def __iter__(self):
        return iter(ROWS.flip(0).split(3))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (ROWS, "takes batches, not a Tensor.*Loader"),
        (TensorDataset(ROWS), "takes batches, not a TensorDataset"),
        ("test.csv", "must be batches"),
        ([], "prediction data is empty"),
        (Loader([], 2), "prediction data is empty"),
        (DataLoader([], 2), "prediction data is empty"),
        (Loader(ROWS, 2, drop_last=True), "drop_last"),
        (DataLoader(ROWS, 2, drop_last=True), "drop_last"),
        (DataLoader(ROWS, 2, sampler=[1, 2]), "gives 2 samples of a dataset of 7.*Subset"),
        (DataLoader(ROWS, 2, sampler=[0, 0, 1, 2, 3, 4, 5]), "some samples twice"),
        (DataLoader(ROWS.split(2), batch_size=None, shuffle=True), "shuffled order"),
        (Deaf(ROWS, 3), "does not follow its batch_sampler"),
        ([object()], "cannot count the samples"),
    ],
)
def test_data_that_cannot_give_each_sample_once_is_refused(data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        predict(nn.Identity(), data)


def test_some_of_the_samples():
    assert predict(nn.Identity(), DataLoader(torch.utils.data.Subset(ROWS, [5, 1]), 2)).equal(ROWS[[5, 1]])
    written = []
    predict(nn.Identity(), DataLoader(ROWS, 2, sampler=[5, 1]), write=lambda at, rows: written.append((at, rows)))
    assert written[0][0] == [5, 1] and written[0][1].equal(ROWS[[5, 1]])


@pytest.mark.parametrize("option", ["forward", "write", "handlers"])
def test_an_option_of_the_wrong_kind_is_refused_by_name(option):
    with pytest.raises(TypeError, match=f"{option} must be"):
        predict(nn.Identity(), [ROWS], **{option: 3})


@on_each_device
def test_outputs_come_to_the_host_and_the_model_comes_back(device):
    model = nn.Linear(2, 3)
    outputs = predict(model, Loader(ROWS, 3), handlers=[ToDevice(device)])
    torch.testing.assert_close(outputs, model(ROWS).detach())
