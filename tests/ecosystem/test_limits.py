"""Where another library cannot be served exactly, camshaft says so, and its remedy works."""

import peft
import pytest
import schedulefree
import torch
import transformers
from opacus.utils.batch_memory_manager import wrap_data_loader

from camshaft import AutoTrainer, Engine, Loader, TrainStep
from camshaft.checks import check_resume
from camshaft.handlers import Accumulate, Checkpoint, ClipGradients, MixedPrecision, ToDevice, Validate, ValidationSet
from tests.ecosystem.comparing import EPOCHS, plain
from tests.ecosystem.members import MEMBERS, mixtral, padded, texts
from tests.ecosystem.private import private
from tests.ecosystem.vision import torchvision
from tests.support import assert_same, batched, plain_training, stop_at, token_loss, token_model, token_samples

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


def test_a_schedule_free_wrapper_is_refused():
    model = token_model()
    with pytest.raises(TypeError, match="must be a torch optimizer"):
        TrainStep(model, schedulefree.ScheduleFreeWrapper(torch.optim.SGD(model.parameters())), token_loss)


def test_to_device_casts_no_graph_and_mixed_precision_trains_on_one():
    def train(handler):
        found, seen = MEMBERS["graphs"](), []
        found.model.convs[0].lin.register_forward_hook(lambda _, inputs, output: seen.append(output.dtype))
        Engine(TrainStep(found.model, found.new_optimizer(), **found.step)).attach(handler).run(found.data())
        return set(seen)

    with pytest.raises(RuntimeError, match="same dtype"):
        train(ToDevice("cpu", dtype=torch.bfloat16))
    assert train(MixedPrecision("bf16")) == {torch.bfloat16}


def test_faster_r_cnn_has_a_validation_loss(monkeypatch):
    def with_losses(model, batch):
        model.training = model.rpn.training = model.roi_heads.training = True
        return model(*batch)

    found = MEMBERS["detection"]()
    options = {"min_size": 16, "max_size": 16, "rpn_anchor_generator": found.model.anchor_generator}
    model = torchvision.models.detection.FasterRCNN(found.model.backbone, 3, **options)
    # These two need torchvision's compiled operators.
    monkeypatch.setattr(torchvision.ops.boxes, "nms", lambda boxes, scores, threshold: scores.argsort(descending=True))
    model.roi_heads.box_roi_pool.forward = lambda maps, boxes, sizes: torch.ones(sum(map(len, boxes)), 4, 7, 7)
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), 1e-4)))
    state = engine.attach(Validate(ValidationSet(found.data(), forward=with_losses))).run(found.data())
    assert state.metrics["valid/loss_classifier"] > 0 and state.metrics["valid/loss_objectness"] > 0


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


def test_check_resume_passes_for_private_training():
    def build():
        model, optimizer, data = private()
        return Engine(TrainStep(model, optimizer, token_loss)), data

    report = check_resume(build)
    assert report.ok, report


@pytest.mark.parametrize(
    "handler", [lambda: Accumulate(2), lambda: ClipGradients(1e-3), lambda: MixedPrecision("fp16")]
)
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
