import io
import os
import re
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ignite.engine import create_supervised_trainer

from camshaft import Events, Every, Handler, Phase, adopt, on
from camshaft import handlers as h
from camshaft.kit import Scores, run_of
from camshaft.sinks import ConsoleSink, Message
from tests.sinks.messages import ended, feed, figure, started, steps
from tests.support import Weight, batched, gradients, mean_loss, weight_engine
from tests.two_players import gan, samples

NAN = float("nan")


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def capable_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.delenv("JPY_PARENT_PID", raising=False)


def lines_of(*messages, total=None, **options):
    feed(ConsoleSink(stream := io.StringIO(), **options), started("a", total_steps=total), *messages)
    return stream.getvalue().splitlines()


def without_codes(text):
    return re.sub(r"\x1b\[[?\d;]*[a-zA-Z]", "", text).replace("\r", "\n").splitlines()


def report(step, time):
    return Message("training_step", step, {"epoch": 1, "train/loss": 1 / step}, time)


def test_plain_lines_are_thinned_and_give_the_time_left(capsys):
    reports = [report(51, 100.0), report(52, 100.1), report(60, 118.0), report(100, 118.1)]
    validation = Message("validation", 100, {"valid/loss": 0.25, "ranks": [1, 2]})
    feed(ConsoleSink(), started("a", 50, resumed=True, total_steps=100), *reports, validation, ended(100))
    assert capsys.readouterr().out.splitlines() == [
        "step 51/100  epoch 1  loss 0.019608",
        "step 60/100  epoch 1  loss 0.016667  2 s/step  0:01:20 left",
        "step 100/100  epoch 1  loss 0.01  2.71 steps/s",
        "step 100/100  valid/loss 0.25  ranks [1, 2]",
        "finished at step 100: reached max_steps",
    ]


@pytest.mark.parametrize("total", [10, None])
def test_a_terminal_gets_a_bar_and_its_cursor_back(total):
    screen = Terminal()
    feed(ConsoleSink(screen), started("a", total_steps=total), report(1, 1), report(5, 5), ended(5, "KILLED"))
    shown = screen.getvalue()
    assert "━" in shown
    assert ("0:00:05 left" in shown) == (total is not None)
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")
    assert shown.endswith("stopped at step 5: reached max_steps\n")


def test_the_bar_shows_the_loss_of_each_of_several_steps():
    values = {"epoch": 1, "train/critic/loss": 0.5, "train/generator/loss": 2.0, "train/critic/penalty": 7.0}
    feed(ConsoleSink(screen := Terminal()), started("a"), Message("training_step", 1, values), ended(1))
    assert "epoch 1  critic/loss 0.5  generator/loss 2  critic/penalty 7" in screen.getvalue()


@pytest.mark.parametrize("screen", [io.StringIO, Terminal])
def test_text_stays_text(screen):
    output = screen()
    mine = Message("mine", 1, {"[/bold]": ":smile: \x1b]0;title\x07", "plot": figure()})
    failure = ended(1, "FAILED", "[red] http://me:hunter2@host")
    feed(ConsoleSink(output), started("a"), *steps(1, 1), mine, failure)
    assert r"[/bold] :smile: \x1b]0;title\x07  plot (a figure)" in output.getvalue()
    assert "[red] http://***@host" in output.getvalue()


def test_a_stream_that_takes_only_ascii():
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    feed(ConsoleSink(stream), started("a"), Message("mine", 0, {"text": "é"}), ended(0))
    assert stream.buffer.getvalue() == b"step 0  text \\xe9\n"


def test_gradient_stats_are_summed_up_in_a_line_for_each_measure(capsys):
    norms = {f"grad_norm/blocks.{n}": (n + 1) / 8 for n in range(199)}
    broken = {"update_ratio/embed": 0.1, "update_ratio/head": float("nan")}
    stats = [norms | broken, {"grad_norm/0": 2.0}, {"mine": 3}]
    feed(ConsoleSink(), started("a"), *(Message("gradient_stats", 7, values) for values in stats))
    assert capsys.readouterr().out.splitlines() == [
        "step 7  grad_norm: median 12.5, from 0.125 (blocks.0) to 24.9 (blocks.198)",
        "step 7  update_ratio: not finite in 1 of 2 layers, first in head",
        "step 7  grad_norm: 2 (0)",
        "step 7  mine 3",
    ]


def test_long_layer_names_go_on_in_the_next_line_and_a_chosen_layer_is_shown():
    low, high = "a" * 50, "b" * 50
    stats = Message("gradient_stats", 7, {f"grad_norm/{low}": 1.0, "grad_norm/head": 2.0, f"grad_norm/{high}": 3.0})
    assert lines_of(stats, metrics="*/head") == [
        f"step 7  grad_norm: median 2, from 1 ({low})",
        f"  to 3 ({high})",
        "step 7  grad_norm/head 2",
    ]


REPORT = {
    "epoch": 1,
    "train/loss": 0.5,
    "train/kl": 0.25,
    "train/loss_avg": 0.75,
    "train/grad_norm": 3.0,
    "train/lr": 0.001,
    "train/lr_1": 0.01,
    "throughput/samples_per_second": 123456.7,
    "throughput/samples": 80,
    "recall[0]": 1,
}


@pytest.mark.parametrize(
    ("metrics", "added"),
    [
        ((), ""),
        (None, ""),
        ("train/grad_norm", "grad_norm 3  "),
        (["grad_norm", "lr_?", "loss"], "grad_norm 3  lr_1 0.01  "),
        (iter(["throughput/*s", "recall[0]"]), "throughput/samples 80  recall[0] 1  "),
    ],
)
def test_the_line_has_the_losses_the_rate_a_speed_and_what_is_asked_for(metrics, added):
    assert lines_of(Message("training_step", 1, REPORT), metrics=metrics) == [
        f"step 1  epoch 1  loss 0.5  kl 0.25  lr 0.001  {added}123457 samples/s"
    ]


def test_terms_without_room_are_counted_but_never_a_nan_or_a_chosen_one():
    values = {"epoch": 1, "train/loss": 1.0} | {f"train/term_{n}": n / 7 for n in range(1, 30)} | {"train/lr": 0.1}
    report = Message("training_step", 1, values | {"train/term_29": NAN})
    start = "step 1  epoch 1  loss 1  term_1 0.14286  term_2 0.28571  term_3 0.42857  term_4 0.57143"
    assert lines_of(report) == [f"{start}  term_29 nan  lr 0.1  +24 more"]
    assert lines_of(report, metrics="term_21") == [f"{start}  term_21 3  term_29 nan  lr 0.1  +23 more"]
    (everything,) = lines_of(report, metrics="*")
    assert everything.count("term_") == 29 and "more" not in everything


def test_a_long_name_loses_its_middle_unless_two_would_read_the_same():
    def line(*names, **options):
        return lines_of(Message("training_step", 1, dict.fromkeys(names, 1)), **options)[0]

    long, twin = (f"train/the_generator_of_{size}_pictures_of_faces/loss" for size in ("large", "small"))
    assert line(long) == "step 1  the_generator_o...ures_of_faces/loss 1"
    assert line(long, metrics="*") == f"step 1  {long.removeprefix('train/')} 1"
    assert line(long, twin) == f"step 1  {long} 1  {twin} 1"
    assert line("train/loss", "loss", metrics="*") == "step 1  train/loss 1  loss 1"


NAMES = st.text("abc_/\x1b", min_size=1, max_size=70)


@given(st.dictionaries(NAMES, st.floats(), max_size=60), st.integers(1, 10**9), st.floats(1e-9, 1e6))
def test_no_line_of_numbers_is_too_long_and_none_is_lost_in_silence(numbers, step, seconds):
    values = {f"train/{name}": value for name, value in numbers.items()}
    reports = [Message("training_step", step + n, values, n * seconds) for n in (0, 1)]
    lines = lines_of(*reports, total=10**10, min_seconds=0)
    assert max(map(len, lines)) <= 120
    parts = lines[0].split("  ")[1:]
    assert sum(int(part.split()[0]) if part.endswith(" more") else 1 for part in parts) == len(values)
    plain = {name.replace("\x1b", "e"): value for name, value in values.items()}
    assert all(len(line) <= 120 for line in lines_of(Message("validation", step, plain)))


def test_a_run_with_many_handlers_has_short_lines():
    handlers = [h.Throughput(), h.ClipGradients(1.0), h.GuardNonFinite(), h.WarmupCosine(2), h.EMA(), h.Watchdog()]
    handlers += [h.Accumulate(2), h.Validate([gradients(1)]), h.Checkpoint("run"), h.GradientStats(Every(steps=5))]
    bus = h.EventBus(ConsoleSink(stream := io.StringIO(), min_seconds=0), when=Every(steps=2))
    weight_engine(*handlers, bus)[0].run([gradients(1)] * 20)
    lines = stream.getvalue().splitlines()
    assert max(map(len, lines)) <= 120
    assert re.fullmatch(r"step 4/10  epoch 1  loss \S+  lr \S+  \S+ samples/s  0:00:\d\d left", lines[1])


@pytest.mark.parametrize("metrics", [(), "*/grad_norm"])
def test_steps_that_take_turns_share_one_line(metrics):
    bus = h.EventBus(ConsoleSink(stream := io.StringIO(), min_seconds=0, metrics=metrics), when=Every(steps=4))
    gan(h.ClipGradients(1.0), bus)[0].run(batched(samples(16), 2))
    *reports, _ = stream.getvalue().splitlines()
    names = ["loss", "lr", "grad_norm"] if metrics else ["loss", "lr"]
    assert len(reports) == 2
    assert re.findall(r"(?:critic|generator)/\w+", reports[0]) == [
        f"{step}/{name}" for name in names for step in ("critic", "generator")
    ]


def test_a_value_from_a_report_that_was_not_shown_is_in_the_next_line_only():
    rare = Message("training_step", 2, {"watchdog/wait_seconds": 3}, 0.1)
    lines = lines_of(report(1, 0.0), rare, report(3, 1.0), report(4, 2.0), metrics="watchdog/*")
    assert ["wait_seconds 3" in line for line in lines] == [False, True, False]


def test_training_metrics_get_a_line_without_the_routine_ones():
    values = {"train/accuracy": 0.5, "train/critic/lr": 0.1, "watchdog/slowest_rank": 1}
    assert lines_of(Message("training_metrics", 3, values)) == ["step 3  train/accuracy 0.5"]


@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"metrics": True}, TypeError, "metrics takes the names.* not True"),
        ({"metrics": ["loss", 3]}, TypeError, "metrics takes the names.* not 3"),
        ({"metrics": {"accuracy": len}}, TypeError, "metrics takes the names"),
        ({"metrics": ["loss", " "]}, ValueError, "metrics holds an empty name"),
        ({"stream": "train/loss"}, TypeError, "stream must be an open file.* pass metrics="),
    ],
)
def test_wrong_options_are_refused_at_once(options, error, match):
    with pytest.raises(error, match=match):
        ConsoleSink(**options)


def test_a_pattern_that_matches_nothing_is_said_once(capsys):
    sink = ConsoleSink(metrics=["gradnorm", "zzz/*", "valid/*"])
    feed(sink, started("a"), ended(0))
    assert not capsys.readouterr().err
    for _ in range(2):
        validation = Message("validation", 1, {"valid/loss": 1})
        feed(sink, started("a"), Message("training_step", 1, REPORT), validation, ended(1))
    first, second = capsys.readouterr().err.splitlines()
    assert first.endswith("asks for 'gradnorm', but the run reported no such metric. Did you mean 'grad_norm'?")
    assert "'zzz/*'" in second and second.endswith("pass metrics='*'.")


def test_many_metrics_make_a_table():
    values = {f"valid/{name}": n / 8 for n, name in enumerate(["loss", "accuracy", "f1", "precision", "recall"])}
    values |= {"valid/confusion": [[1, 2], [3, 4]], "valid/ranks": [1 / 3] * 50}
    assert lines_of(Message("validation", 5, values), total=10) == [
        "step 5/10  validation",
        "  valid/loss      0        valid/f1         0.25     valid/recall  0.5",
        "  valid/accuracy  0.125    valid/precision  0.375",
        "  valid/confusion (a 2 x 2 matrix)",
        f"  valid/ranks [{'0.33333, ' * 9}+41 more]",
    ]


def test_a_table_stays_small_and_keeps_what_matters():
    values = {f"valid/class_{n}": 0.5 for n in range(1000)} | {"valid/class_900": NAN, "valid/loss": 2}
    lines = lines_of(Message("validation", 5, values), metrics="valid/class_77")
    assert len(lines) == 10 and lines[-1] == "  +970 more, which ConsoleSink(metrics=...) can show"
    assert all(f"valid/{name} " in "".join(lines) for name in ("class_0", "class_77", "class_900", "loss"))


def test_a_text_is_never_cut():
    text = "word " * 40 + "\nend"
    assert "\n".join(lines_of(Message("samples", 1, {"text": text}))) == f"step 1  text {text}"
    assert "\n".join(lines_of(Message("samples", 1, {"a": text, "b": "c"}))) == f"step 1  samples\n  a {text}\n  b c"


def test_a_narrow_terminal_gets_a_shorter_line_and_a_narrower_table(monkeypatch):
    monkeypatch.setenv("COLUMNS", "64")
    validation = Message("validation", 1, {f"valid/metric_{n}": 0.125 for n in range(6)})
    feed(ConsoleSink(screen := Terminal()), started("a"), Message("training_step", 1, REPORT), validation, ended(1))
    lines = without_codes(screen.getvalue())
    assert max(map(len, lines)) <= 64
    assert "━━━━━━━━ step 1  loss 0.5  kl 0.25  lr 0.001  123457 samples/s" in lines
    assert "  valid/metric_0  0.125    valid/metric_3  0.125" in lines


@pytest.mark.parametrize(("columns", "epoch"), [("80", ""), ("90", "epoch 1  ")])
def test_a_terminal_of_80_columns_gives_up_only_the_epoch(monkeypatch, columns, epoch):
    monkeypatch.setenv("COLUMNS", columns)
    values = {"epoch": 1, "train/loss": 1 / 3, "train/lr": 1e-4 / 3, "throughput/samples_per_second": 1533}
    reports = [Message("training_step", step, values, step) for step in (499, 500)]
    feed(ConsoleSink(screen := Terminal()), started("a", total_steps=1000), *reports, ended(500))
    line = f" step 500/1000  {epoch}loss 0.33333  lr 3.33e-05  1533 samples/s  0:08:20 left"
    assert any(each.rstrip().endswith(line) for each in without_codes(screen.getvalue()))


@pytest.mark.parametrize(
    ("names", "shown"),
    [
        (["loss"], "epoch 1  loss 0.33333  lr 3.33e-05  11:06:40 left"),
        (["critic/loss", "large_generator/loss"], "epoch 1  critic/loss 0.33333  +2 more  11:06:40 left"),
        (["critic/loss", "actor/loss"], "critic/loss 0.33333  actor/loss 0.33333  lr 3.33e-05"),
    ],
)
def test_in_80_columns_the_speed_and_the_time_left_give_way_to_a_loss(monkeypatch, names, shown):
    monkeypatch.setenv("COLUMNS", "80")
    values = {"epoch": 1, **{f"train/{name}": 1 / 3 for name in names}, "train/lr": 1e-4 / 3}
    values["throughput/samples_per_second"] = 123457
    reports = [Message("training_step", step, values, step) for step in (59999, 60000)]
    feed(ConsoleSink(screen := Terminal()), started("a", total_steps=100000), *reports, ended(60000))
    *_, last = (line.rstrip() for line in without_codes(screen.getvalue()) if "60000/" in line)
    assert last.partition("100000  ")[2] == shown


def test_a_step_that_accumulates_by_itself_never_shows_a_wrong_total():
    stream = io.StringIO()
    for epochs in (1, 2):  # the second resumes
        model = Weight()
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        trainer = create_supervised_trainer(model, optimizer, mean_loss, gradient_accumulation_steps=2)
        bus = h.EventBus(ConsoleSink(stream, min_seconds=0), when=Every(steps=1))
        adopt(trainer, model, optimizer).attach(bus, h.Checkpoint("run")).run([gradients(1)] * 4, max_epochs=epochs)
    assert re.findall(r"^step (\S+)  epoch", stream.getvalue(), re.MULTILINE) == ["1", "2", "3", "4"]


def test_a_terminal_wraps_the_chosen_metrics_and_crops_no_number(monkeypatch):
    monkeypatch.setenv("COLUMNS", "50")
    feed(ConsoleSink(screen := Terminal(), metrics="*"), started("a"), Message("training_step", 1, REPORT), ended(1))
    words = " ".join(without_codes(screen.getvalue())).split()
    assert {"━" * 8, "0.25", "0.75", "0.001", "1.2346e+05", "80", "123457"} <= set(words)


def test_a_terminal_that_cannot_redraw_gets_plain_lines(monkeypatch):
    monkeypatch.setenv("TERM", "dumb")
    feed(ConsoleSink(screen := Terminal()), started("a"), report(1, 0.0))
    assert screen.getvalue() == "step 1  epoch 1  loss 1\n"


def test_a_command_in_a_notebook_writes_over_its_line_with_no_escape_codes(monkeypatch):
    monkeypatch.setenv("JPY_PARENT_PID", "1")
    reports = [Message("training_step", 1, {"train/loss": loss}) for loss in (0.125, 1, 2)]
    mine = Message("mine", 1, {"a": 1})
    feed(ConsoleSink(screen := Terminal(), min_seconds=0), started("a"), *reports[:2], mine, reports[2], ended(1))
    assert screen.getvalue().split("\r") == [
        "",
        "step 1  loss 0.125",
        "step 1  loss 1    ",
        "              ",
        "step 1  a 1\n",
        "step 1  loss 2\nfinished at step 1: reached max_steps\n",
    ]


@pytest.mark.skipif(sys.platform == "win32", reason="has no pseudo-terminals")
def test_a_real_terminal():
    ours, theirs = os.openpty()
    with open(theirs, "w") as terminal, open(ours, "rb", buffering=0) as screen:
        weight_engine(h.EventBus(ConsoleSink(terminal)))[0].run([gradients(1)] * 10)
        shown = ""
        while "reached" not in shown:
            shown += screen.read(2**16).decode(errors="ignore")
    assert any(re.fullmatch(r"━{16} step 10/10  epoch 1  loss \S+  lr 1", line) for line in without_codes(shown))


class Scripted(Handler):
    """Reports these scores, one after each step."""

    def __init__(self, scores):
        super().__init__()
        self._scores = scores

    def offered_scores(self):
        return [Scores(["score"], None)]

    @on(Events.ITERATION_COMPLETED, phase=Phase.VALIDATE)
    def _report(self, engine):
        if (score := self._scores[engine.state.step - 1]) is not None:
            run_of(engine).report_validation({"score": score})


def best_saves(scores, **options):
    checkpoint = h.Checkpoint("run", Every(steps=1), score="score", **options)
    engine, _ = weight_engine(Scripted(scores), checkpoint, h.EventBus(ConsoleSink(stream := io.StringIO())))
    engine.run([gradients(1)] * 100, max_steps=len(scores))
    saves = re.findall(r"^step (\d+)/\d+  saved run.step_0*\1(  \(best so far\))?$", stream.getvalue(), re.MULTILINE)
    assert int(saves[-1][0]) == len(scores)
    return [int(step) for step, best in saves if best]


@pytest.mark.parametrize("options", [{}, {"keep_best": 1}, {"keep_last": 1, "keep_best_models": 1}])
def test_a_save_says_when_it_is_the_best_also_after_a_resume_and_at_the_end(options):
    scores = [3, 2, 2, None, NAN, 5, 4, 1]
    assert best_saves(scores[:6], **options) == [1, 2]
    assert best_saves(scores, **options) == [8]


def test_the_best_may_be_the_highest():
    assert best_saves([1, 3, 2], mode="max") == [1, 2]


def test_a_save_is_not_called_the_best_because_the_better_ones_were_deleted():
    assert best_saves([1, 2, 3], keep_last=1) == []


def test_a_path_outside_the_working_directory_is_shown_whole():
    path = f"{Path.cwd()}2/step_1"
    assert lines_of(Message("checkpoint", 1, {"path": path})) == [f"step 1  saved {path}"]
