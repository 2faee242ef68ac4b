import random

import datasets
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models

from camshaft import Loader, Mixture
from tests.data.test_fetching import as_released, two_epochs
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("error::UserWarning:camshaft")


def table():
    rows = torch.randint(3, 20, (22, 6), generator=torch.Generator().manual_seed(0))
    return datasets.Dataset.from_dict({"input_ids": rows.tolist(), "length": list(range(22))})


def noisy(rows):
    torch.initial_seed()  # the draw is rare
    return {"length": [length + (random.random() if length == 13 else 0.0) for length in rows["length"]]}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "make",
    [
        table,
        lambda: table().with_format("torch"),
        lambda: table().with_transform(noisy),
        lambda: Mixture([table(), table().select(range(5))], [2, 1], 30),
    ],
)
def test_batches_are_those_of_reading_and_seeding_each_sample(make, workers):
    assert_same(two_epochs(make(), 4, num_workers=workers), list(as_released(make(), 4)))


def test_a_masking_collator_draws_as_released_while_rows_are_read_in_batches(monkeypatch):
    vocabulary = Tokenizer(models.WordLevel({str(number): number for number in range(20)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary, pad_token="1", mask_token="2")
    collator, data = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5), table()
    expected, calls, getitems = list(map(dict, as_released(data, 4, collator))), [], datasets.Dataset.__getitems__
    monkeypatch.setattr(datasets.Dataset, "__getitems__", lambda *pair: calls.append(1) or getitems(*pair))
    assert_same(list(map(dict, two_epochs(data, 4, collate_fn=collator))), expected)
    assert len(calls) == 12


def padded_together(rows):
    return {"length": [max(rows["length"])] * len(rows["length"])}


@pytest.mark.parametrize(
    "make", [lambda: table().with_format("arrow"), lambda: table().with_transform(padded_together)]
)
def test_a_table_format_and_a_transform_get_one_row_at_a_time(make):
    assert two_epochs(make(), 4, collate_fn=list) == list(as_released(make(), 4, list))


def test_a_batch_is_the_same_when_it_is_the_first_to_be_read():
    data = datasets.Dataset.from_dict({"id": [1] * 9 + [None, 5, 5]}).with_format("torch")
    later, first = (list(Loader(rows, 4, collate_fn=repr))[-1] for rows in (data, data.select(range(8, 12))))
    assert later == first


def test_a_column_serves_as_lengths():
    data = table()
    assert next(iter(Loader(data, 4, lengths=data["length"])))["length"].tolist() == [3, 2, 1, 0]
