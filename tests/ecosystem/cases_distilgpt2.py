"""Apart from the other cases, since it is skipped where the model cannot be downloaded."""

import transformers

from camshaft import load_model
from camshaft.handlers import Materialize, Shard
from tests.distributed.harness import case
from tests.ecosystem.cases_large import TOKENS, distilgpt2, logits, start
from tests.handlers.test_materialize import on_meta
from tests.support import assert_same


@case(2)
def the_logits_are_those_of_from_pretrained():
    folder = distilgpt2()
    model = on_meta(
        lambda: transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    )
    start(model, Shard(type(model.transformer.h[0])), Materialize(weights=folder))
    assert sum(each.to_local().numel() for each in model.parameters()) < 0.51 * model.num_parameters()
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert_same(logits(model), logits(expected))
    assert_same(*(each.generate(TOKENS[:1], max_new_tokens=3) for each in (model, expected)))
    assert not any(load_model(expected, folder))
