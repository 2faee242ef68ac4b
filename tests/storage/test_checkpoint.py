import json
import math
import os
import shutil
import subprocess
import sys
import threading
import warnings
from collections import defaultdict
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import prune

from camshaft import CheckpointError, Engine, Events, Every, Handler, TrainStep, load_model
from camshaft.cli import main
from camshaft.handlers import EMA, Accumulate, Checkpoint, EventBus, Validate
from camshaft.handlers.checkpoint import contents
from camshaft.storage import tensor_files, writer
from camshaft.storage.snapshot import Snapshot
from tests.support import (
    Recorder,
    Weight,
    assert_same,
    gradients,
    mean_loss,
    script_scores,
    stop_at,
    token_model,
    weight_engine,
)

DATA = [gradients(1)] * 10


def kept(folder="run"):
    """By step: whether more than the weights is there."""
    return {int(path.name[5:]): (path / "state.safetensors").exists() for path in sorted(Path(folder).glob("step_*"))}


def scored_run(scores, steps, folder="run", **options):
    checkpoint = Checkpoint(folder, Every(steps=1), score="valid/loss", **options)
    engine, _ = weight_engine(checkpoint, Validate(DATA[:1], Every(steps=1)))
    script_scores(engine, lambda step: scores[step - 1])
    engine.run(DATA, max_steps=steps)


def test_a_stop_on_a_due_step_saves_it_once():
    sink = Recorder()
    engine, _ = weight_engine(Checkpoint("run", Every(steps=4)), EventBus(sink))
    stop_at(engine, 8)
    engine.run(DATA)
    assert [message.step for message in sink.of("checkpoint")] == list(kept()) == [4, 8]


def test_the_ranking_survives_resuming_and_moving():
    options = {"keep_best": 1, "keep_last": 1, "mode": "max"}
    scored_run([0.5, 0.9, 0.7, 0.6], 3, "first", **options)
    shutil.move("first", "run")
    scored_run([0.5, 0.9, 0.7, 0.6], 4, **options)
    assert list(kept()) == [2, 4]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, dict.fromkeys(range(1, 7), True)),
        ({"keep_best": 2}, {2: True, 4: True, 6: True}),
        ({"keep_last": 2, "keep_every": 3}, {3: True, 5: True, 6: True}),
        ({"keep_last_models": 2, "keep_best_models": 1}, {2: False, 5: False, 6: True}),
    ],
)
def test_retention_is_the_union_of_the_rules(options, expected):
    scored_run([math.nan, 1, 5, 2, 4, 3], 6, **options)
    assert kept() == expected
    model = Weight()
    for step in expected:
        load_model(model, "run", which=step)
        assert model.w.item() == -step


def test_only_a_validated_step_has_a_score():
    engine, _ = weight_engine(
        Checkpoint("run", Every(steps=1), keep_best=9, score="valid/loss"),
        Validate(DATA, Every(steps=3), at_start=True),
    )
    engine.run(DATA, max_steps=7)
    assert list(kept()) == [0, 3, 6, 7]


def test_schedules_under_which_the_best_could_go_unsaved_are_refused():
    engine, _ = weight_engine(
        Checkpoint("run", Every(steps=4), keep_best=1, score="valid/loss"), Validate(DATA, Every(steps=2))
    )
    with pytest.raises(ValueError, match="best could go unsaved"):
        engine.run(DATA)
    assert engine.state.step == 0


def test_it_deletes_only_what_it_wrote():
    weight_engine(Checkpoint("run"))[0].run(DATA, max_steps=1)
    own = [Path("run/notes.txt"), Path("run/step_00000001/sample.txt"), Path("run/step_00000002/plot.png")]
    own[2].parent.mkdir()
    for path in own:
        path.write_text("mine")
    weight_engine(Checkpoint("run", Every(steps=1), keep_last=1))[0].run(DATA, max_steps=3)
    assert kept() == {1: False, 2: False, 3: True}
    assert [path.read_text() for path in own] == ["mine"] * 3


def test_non_finite_weights_never_displace_a_good_checkpoint():
    engine, _ = weight_engine(Checkpoint("run", Every(steps=1), keep_last=1))
    with pytest.warns(UserWarning, match="w is not finite"):
        engine.run([gradients(1), gradients(math.inf), gradients(math.nan)])
    assert list(kept()) == [1]


def test_training_goes_on_during_a_write_which_holds_the_earlier_weights(monkeypatch):
    released, save_file = threading.Event(), writer.save_file
    monkeypatch.setattr(writer, "save_file", lambda *args: released.wait(60) and save_file(*args))
    engine, _ = weight_engine(Checkpoint("run", Every(steps=6)))
    engine.add_event_handler(Events.OPTIMIZER_STEPPED(once=9), released.set)
    engine.run(DATA)
    assert safetensors.torch.load_file("run/step_00000006/model.safetensors")["w"].item() == -6


def test_saving_on_demand():
    checkpoint, paths = Checkpoint("run", Every(steps=99)), []
    engine, _ = weight_engine(checkpoint, Accumulate(2))

    @engine.on(Events.ITERATION_COMPLETED(once=[2, 3]))
    def save():
        if engine.state.iteration == 2:
            paths.append((checkpoint.save() / "manifest.json").exists())
        else:
            with pytest.raises(CheckpointError, match="between updates"):
                checkpoint.save()
            checkpoint.request_save()

    engine.run(DATA)
    assert paths == [True] and list(kept()) == [1, 2, 5]
    assert checkpoint.save() == Path("run/step_00000005").absolute()


def test_an_exception_triggers_no_save():
    engine, _ = weight_engine(Checkpoint("run", Every(steps=2)))
    engine.add_event_handler(Events.OPTIMIZER_STEPPED(once=3), lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        engine.run(DATA)
    assert list(kept()) == [2]


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(2, 4, 2).to(memory_format=torch.channels_last)
        self.rnn = nn.LSTM(4, 4)
        flat = torch.cat([parameter.detach().flatten() for parameter in self.rnn.parameters()])
        for parameter, part in zip(self.rnn.parameters(), flat.split([64, 64, 16, 16]), strict=True):
            parameter.data = part.view_as(parameter)  # packed into one storage, as cuDNN does
        self.first, self.tied, self.low = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1).bfloat16()
        self.tied.weight = self.first.weight
        self.register_buffer("mask", torch.tensor([0, -math.inf]))

    def forward(self, x):
        return self.low(self.tied(self.first(self.rnn(self.convolution(x).flatten(1))[0])).bfloat16()).float()


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: torch.compile(model, backend="eager")])
@pytest.mark.parametrize("optimizer", [lambda parameters: torch.optim.AdamW(parameters, fused=True), torch.optim.NAdam])
def test_awkward_models_round_trip(wrap, optimizer):
    data = [(torch.randn(3, 2, 2, 2), torch.randn(3, 1))]

    def run(folder, steps, seed=0):
        torch.manual_seed(seed)
        model = Awkward()
        Engine(TrainStep(wrap(model), optimizer(model.parameters()), nn.MSELoss())).attach(Checkpoint(folder)).run(
            data, max_steps=steps
        )
        return model

    run("run", 2)
    resumed, fresh = run("run", 4, seed=1), Awkward()
    assert_same(resumed, run("straight", 4))
    assert resumed.tied.weight is resumed.first.weight
    fresh.rnn = nn.LSTM(4, 4)  # safetensors cannot load into a packed one
    safetensors.torch.load_model(fresh, "run/step_00000004/model.safetensors")
    assert_same(fresh, resumed)


def test_extra_objects_and_a_loss_with_parameters():
    def run(steps):
        model, loss_fn, teacher = Weight(1.0), nn.Bilinear(1, 1, 1), nn.Linear(2, 2)
        optimizer = torch.optim.SGD([model.w, *loss_fn.parameters()], lr=0.1)
        Engine(TrainStep(model, optimizer, loss_fn)).attach(Checkpoint("run", extra={"teacher": teacher})).run(
            DATA, max_steps=steps
        )
        return nn.ModuleList([loss_fn, teacher])

    assert_same(run(1), run(1))


def test_state_that_would_need_pickle_is_refused_before_the_first_step():
    class Holder(Handler):
        def state_dict(self):
            return {"lock": threading.Lock()}

        load_state_dict = print

    engine, _ = weight_engine(Checkpoint("run"), Holder())
    with pytest.raises(CheckpointError, match=r"Holder/lock is a lock"):
        engine.run(DATA)
    assert engine.state.step == 0


def test_files_follow_the_umask():
    before = os.umask(0o027)
    try:
        weight_engine(Checkpoint("run"))[0].run(DATA)
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in Path("run/step_00000010").iterdir()} == {0o640}


def flip_last_byte(path):
    raw = path.read_bytes()
    path.write_bytes(raw[:-1] + bytes([raw[-1] ^ 1]))


def edit_manifest(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def link_outside(folder):
    shutil.move(folder / "model.safetensors", "outside")
    (folder / "model.safetensors").symlink_to(Path("outside").absolute())


DAMAGE = {
    "model.safetensors does not match": lambda folder: flip_last_byte(folder / "model.safetensors"),
    "has 9 bytes": lambda folder: os.truncate(folder / "state.safetensors", 9),
    "state.safetensors is missing": lambda folder: (folder / "state.safetensors").unlink(),
    "manifest.json is missing": lambda folder: (folder / "manifest.json").unlink(),
    "not valid JSON": lambda folder: os.truncate(folder / "manifest.json", 30),
    "manifest.json does not match": lambda folder: edit_manifest(folder, scores={"valid/loss": 0}),
    "over the limit": lambda folder: os.truncate(folder / "manifest.json", 2**33),
    "nested over 8": lambda folder: (folder / "manifest.json").write_text("[" * 10**6),
    "is nested": lambda folder: edit_manifest(folder, scores=json.loads("[" * 9 + "]" * 9)),
    "within its folder": lambda folder: edit_manifest(folder, files={"../model.safetensors": {}}),
    "leaves the folder": link_outside,
}


@pytest.mark.parametrize("problem", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(problem, capsys):
    weight_engine(Checkpoint("run", Every(steps=1)))[0].run(DATA, max_steps=2)
    DAMAGE[problem](Path("run/step_00000002"))
    assert main(["inspect", "run"]) == 1 and problem in capsys.readouterr().out
    engine, model = weight_engine(Checkpoint("run"))
    with pytest.warns(UserWarning, match=f"step 2 is damaged.*{problem}"):
        engine.run(DATA, max_steps=3)
    assert model.w.item() == -3 and list(kept()) == [1, 3] and Path("run/damaged_1/step_00000002").is_dir()


def test_what_cannot_be_resumed_is_an_error_every_time_and_never_a_fresh_start():
    weight_engine(Checkpoint("run", Every(steps=1)))[0].run(DATA, max_steps=2)
    model = token_model()
    with pytest.raises(CheckpointError, match=r"missing: 0.weight, 0.bias.*unexpected: w"):
        Engine(TrainStep(model, torch.optim.SGD(model.parameters()), nn.MSELoss())).attach(Checkpoint("run")).run(DATA)
    edit_manifest(Path("run/step_00000002"), version=2)
    with pytest.raises(CheckpointError, match="newer"):
        weight_engine(Checkpoint("run"))[0].run(DATA)
    shutil.rmtree("run/step_00000002")
    flip_last_byte(Path("run/step_00000001/state.safetensors"))
    for _ in range(2):
        with pytest.raises(CheckpointError, match=r"No checkpoint.*can be resumed"):
            weight_engine(Checkpoint("run"))[0].run(DATA)


def test_a_second_engine_on_the_folder_is_refused():
    engine, _ = weight_engine(Checkpoint("run"))
    engine.add_event_handler(Events.OPTIMIZER_STEPPED, lambda: weight_engine(Checkpoint("./run/"))[0].run(DATA))
    with pytest.raises(CheckpointError, match="Another run"):
        engine.run(DATA)


@pytest.fixture
def averaged_run():
    checkpoint = Checkpoint("run", Every(steps=1), score="valid/loss", mode="max")
    weight_engine(checkpoint, EMA(0.5, warmup=False), Validate(DATA, Every(steps=1)))[0].run(DATA, max_steps=3)


@pytest.mark.parametrize(
    ("path", "options", "weight"),
    [
        ("run", {}, -2.125),
        ("run", {"weights": "raw"}, -3),
        ("run", {"which": "best"}, -0.5),
        ("run", {"which": 2, "weights": "ema"}, -1.25),
        ("run/step_00000002", {"weights": "raw"}, -2),
        ("run/step_00000002/model.safetensors", {}, -2),
    ],
)
def test_load_model_and_export_offer_the_same_choices(averaged_run, path, options, weight):
    model = Weight()
    load_model(model, path, **options)
    assert main(["export", path, "out/model.safetensors", *(f"--{key}={value}" for key, value in options.items())]) == 0
    assert model.w.item() == safetensors.torch.load_file("out/model.safetensors")["w"].item() == weight


def test_inspect(averaged_run, capsys):
    assert main(["inspect", "run"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[3] == "" and lines[0].endswith("valid/loss=-0.5  best")
    assert main(["inspect", "nowhere"]) == main(["export", "run", "run/step_00000001/model.safetensors"]) == 1


def test_the_command_is_silent_when_its_reader_has_gone(averaged_run):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing) as closed:
        command = [sys.executable, "-m", "camshaft.cli", "inspect", "run"]
        result = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (1, "")


def test_keys_that_change_in_a_run_get_one_warning_whose_advice_works():
    def build():
        torch.manual_seed(0)
        model = nn.Linear(4, 1)
        engine = Engine(TrainStep(model, torch.optim.AdamW(model.parameters()), nn.MSELoss()))
        engine.add_event_handler(Events.OPTIMIZER_STEPPED(once=2), lambda: prune.l1_unstructured(model, "weight", 2))
        return engine.attach(Checkpoint("run", Every(steps=1))), model

    data = [(torch.ones(2, 4), torch.ones(2, 1))] * 6
    engine, first = build()
    with warnings.catch_warnings(record=True, action="always") as caught:
        engine.run(data, max_steps=4)
    assert ["gained or lost keys" in str(each.message) for each in caught] == [True]
    engine, second = build()
    prune.identity(second, "weight")
    assert engine.run(data, max_steps=6).step == 6
    assert second.weight_mask.sum() == 2 and second.weight_mask.equal(first.weight_mask)


def test_loading_part_of_a_model():
    source, model = (
        token_model(seed=1),
        nn.Sequential(nn.Linear(4, 6), nn.Linear(1, 1), nn.Tanh(), nn.Linear(6, 2)).double(),
    )
    safetensors.torch.save_file(source.state_dict(), "bare.safetensors")
    with pytest.raises(CheckpointError, match=r"of another shape: 3.weight"):
        load_model(model, "bare.safetensors")
    with pytest.warns(UserWarning, match="missing: 1.weight"):
        report = load_model(model, "bare.safetensors", strict=False)
    assert report == (["1.weight", "1.bias"], [], ["3.weight", "3.bias"])
    assert_same(model[0], source[0])
    torch.save(source.state_dict(), "pickled.pt")
    with pytest.raises(CheckpointError, match="not a safetensors file"):
        load_model(source, "pickled.pt")


class Centered(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("center", torch.zeros(()))

    def forward(self, prediction, target):
        self.center = 0.5 * self.center + prediction.detach().mean()
        return (prediction - self.center).square().mean()


class CountingSGD(torch.optim.SGD):
    def step(self):
        self.state["calls"] = self.state.get("calls", 0) + 1
        self.param_groups[0]["lr"] = 0.1 / self.state["calls"]
        super().step()


class Tallies(Handler):
    def __init__(self):
        self.kept = defaultdict(list)

    def state_dict(self):
        return {"kept": self.kept}

    def load_state_dict(self, state):
        self.kept = state["kept"]


@pytest.mark.filterwarnings("error::UserWarning:camshaft", "ignore:Sparse")
def test_unusual_state_resumes_exactly():
    def run(folder, steps):
        torch.manual_seed(0)
        observer = torch.ao.quantization.PerChannelMinMaxObserver(ch_axis=1)  # it resizes its buffers
        model, tallies = nn.Sequential(nn.Embedding(5, 2, sparse=True), observer), Tallies()
        model.register_buffer("sea", torch.tensor([1.0, math.nan]))
        model.register_buffer("graph", torch.eye(3000).to_sparse_csr())
        engine = Engine(TrainStep(model, CountingSGD(model.parameters(), momentum=0.9), Centered()))
        engine.add_event_handler(Events.OPTIMIZER_STEPPED, lambda: tallies.kept[engine.state.step].append(b"x"))
        engine.attach(Checkpoint(folder), tallies).run([(torch.tensor([1, 1, 3]), torch.zeros(3))], max_steps=steps)
        return model[0].weight.tolist(), observer.min_val.tolist(), model.graph.to_dense().trace(), tallies.kept

    run("run", 2)
    assert run("run", 4) == run("straight", 4)
    assert Path("run/step_00000004/model.safetensors").stat().st_size < 100_000


def test_going_back_past_kept_weights_does_not_call_them_damaged():
    scored_run([1, 2, 3], 3, keep_best=1, keep_last_models=2)
    flip_last_byte(Path("run/step_00000003/state.safetensors"))
    with pytest.warns(UserWarning, match="step"):
        scored_run([1, 2, 3], 1)
    assert (kept("run/damaged_1"), kept("run/earlier_1")) == ({3: True}, {2: False})


class Holding:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]

    def __iter__(self):
        return iter(DATA)


def hold(value, steps):
    weight_engine(Checkpoint("run", keep_last=1, extra={"held": (held := Holding(value))}))[0].run(
        DATA, max_steps=steps
    )
    return held.value


def test_state_too_long_to_be_read_back_never_displaces_a_good_checkpoint(monkeypatch):
    monkeypatch.setattr(tensor_files, "_LONGEST_HEADER", 100_000)
    numbers = list(range(50_000))
    hold([], 1)
    engine, _ = weight_engine(Checkpoint("run", keep_last=1, extra={"more": Holding(numbers)}))
    with (
        pytest.warns(UserWarning, match="differs"),
        pytest.raises(CheckpointError, match="as tensors, arrays or bytes"),
    ):
        engine.run(DATA, max_steps=2)
    assert list(kept()) == [1]
    weight_engine(Checkpoint("remedy", extra={"more": Holding(torch.tensor(numbers))}))[0].run(DATA)


def test_a_key_that_is_not_utf8_and_a_conjugate_view_come_back():
    number = torch.tensor([1j])
    hold({"\udcff": number, "conjugate": number.conj(), "plus": number.imag, "minus": number.conj().imag}, 1)
    values = {key: each.item() for key, each in hold(None, 2).items()}
    assert values == {"\udcff": 1j, "conjugate": -1j, "plus": 1, "minus": -1}


@pytest.mark.filterwarnings("ignore:ComplexHalf", "ignore:torch.quantize_per_tensor")
@pytest.mark.parametrize("cast", [torch.Tensor.chalf, lambda x: torch.quantize_per_tensor(x, 1.0, 0, torch.qint8)])
def test_a_dtype_that_no_file_can_hold_is_refused_before_the_first_step(cast):
    engine, _ = weight_engine(Checkpoint("run", extra={"held": Holding(cast(torch.ones(2)))}))
    with pytest.raises(CheckpointError, match=r"held/value has the dtype torch\."):
        engine.run(DATA)
    assert engine.state.step == 0


def test_data_whose_state_would_need_pickle_is_refused_after_the_first_step():
    engine, _ = weight_engine(Checkpoint("run"))
    with pytest.raises(CheckpointError, match=r"data/.*value is a object"):
        engine.run(Holding(object()))
    assert engine.state.step == 1


def test_a_chosen_step_that_cannot_be_resumed_points_to_the_others():
    scored_run([1, 2, 3], 3, keep_last_models=3)
    with pytest.raises(CheckpointError, match=r"^Step 1 of .* Only its weights were kept.*resume=True"):
        scored_run([1, 2, 3, 4], 4, resume=1)
    scored_run([1, 2, 3, 4], 4, resume=True)
    assert kept() == {1: False, 2: False, 3: True, 4: True}


class Diary(Weight):
    def __init__(self):
        super().__init__()
        self.seen = torch.zeros(0)

    def forward(self, x):
        self.seen = torch.cat([self.seen, self.w.detach()])
        return super().forward(x)

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


def test_extra_state_may_be_a_tensor_that_grows():
    for steps in (2, 3):
        model = Diary()
        engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=1), mean_loss))
        engine.attach(Checkpoint("run")).run(DATA, max_steps=steps)
    assert model.seen.tolist() == [0, -1, -2]


def test_a_module_that_differs_a_little_between_ranks_is_not_taken_for_shared():
    def mark(entry=0, pointer=0):
        bank = Diary()
        bank.register_buffer("entries", torch.zeros(100_000))
        bank.entries[1], bank.seen = entry, pointer
        return contents._mark(bank.state_dict(), bank)  # noqa: SLF001

    assert mark() == mark() and mark() != mark(entry=1) and mark() != mark(pointer=1)


def test_a_ranks_own_buffers_come_back_from_under_the_first_releases_keys(monkeypatch):
    def add(snapshot, part, tree, add=Snapshot.add):
        own = {"buffers": {"_checkpoint_wrapped_module.count": torch.ones(())}}
        add(snapshot, part, tree | own if part == "local" else tree)

    monkeypatch.setattr(Snapshot, "add", add)
    for _ in range(2):
        engine, model = weight_engine(Checkpoint("run"))
        model.register_buffer("count", torch.zeros(()))
        engine.run(DATA)
    assert model.count == 1
