"""Where another library cannot be served exactly, camshaft says so, and its remedy works."""

import peft
import pytest
import torch
import transformers
from opacus.utils.batch_memory_manager import wrap_data_loader

from camshaft import AutoTrainer, Engine, Loader, TrainStep
from camshaft.handlers import Accumulate, Checkpoint, ClipGradients, Validate
from tests.ecosystem.comparing import EPOCHS, plain
from tests.ecosystem.members import MEMBERS, mixtral, padded, texts
from tests.ecosystem.private import private
from tests.support import assert_same, batched, plain_training, stop_at, token_loss, token_samples

pytestmark = pytest.mark.filterwarnings("error::UserWarning:camshaft", "ignore:Full backward hook")


def test_a_routers_loss_is_no_mean_over_the_targets():
    model = mixtral(output_router_logits=True)
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()))).attach(Accumulate(2))
    with pytest.warns(UserWarning, match="counts=") as caught:
        engine.run(Loader(texts(), 2, collate_fn=padded))
    assert len(caught) == 1


def test_adapters_on_a_loaded_model_are_told_of_its_eval_mode():
    MEMBERS["causal"]().model.save_pretrained("saved")
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("saved"), peft.LoraConfig(r=2))
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters())))
    with pytest.warns(UserWarning, match="eval mode"):
        engine.run([padded(texts())])
    model.train()
    engine.run([padded(texts())])


@pytest.mark.parametrize("options", [{}, {"loss": None}])
def test_auto_trainer_takes_a_models_own_loss(options):
    found, (expected, loss) = MEMBERS["causal"](), plain(MEMBERS["causal"]())
    options = {**options, "grad_accum_steps": 2, "use_warmup_cosine": False, "verbose": False}
    trainer = AutoTrainer(found.model, found.new_optimizer(), found.data(), valid_data=found.data(), **options)
    trainer.train(epochs=EPOCHS)
    assert_same(found.model, expected, found.tolerance)
    assert trainer.state.metrics["valid/loss"] == pytest.approx(loss, rel=1e-5)


def private_run(*handlers, stop=None):
    model, optimizer, data = private()
    engine = Engine(TrainStep(model, optimizer, token_loss)).attach(*handlers)
    if stop:
        stop_at(engine, stop)
    return engine.run(data, max_epochs=2)


def test_private_training_equals_the_plain_loop_and_resumes():
    expected, held_out = plain_training(*private(), epochs=2), token_samples(5, seed=2)
    for stop in (2, None):
        state = private_run(Validate(Loader(held_out, 2)), Checkpoint("run"), stop=stop)
    assert state.resumed
    assert_same(state.model, expected)
    ((inputs, targets),) = batched(held_out, 5)
    assert state.metrics["valid/loss"] == pytest.approx(token_loss(expected.eval()(inputs), targets).item())


@pytest.mark.parametrize("handler", [lambda: Accumulate(2), lambda: ClipGradients(1e-3)])
def test_handlers_that_a_private_update_would_ignore_are_refused(handler):
    with pytest.raises(ValueError, match="BatchMemoryManager"):
        private_run(handler())


def test_opacus_splits_its_batches_itself():
    def seeded():
        return torch.Generator().manual_seed(0)

    model, optimizer, data = private(seeded)
    data = wrap_data_loader(data_loader=data, max_batch_size=2, optimizer=optimizer)
    per_sample = {"loss_fn": lambda logits, targets: token_loss(logits[:, 0], targets[:, 0])}
    Engine(TrainStep(model, optimizer, **per_sample)).run(data, max_epochs=2)
    assert_same(model, plain_training(*private(seeded), **per_sample, epochs=2), 1e-7)
