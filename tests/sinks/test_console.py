import io

import pytest

from camshaft.sinks import ConsoleSink, Message
from tests.sinks.messages import ended, feed, figure, started, steps


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def capable_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")


def report(step, time):
    return Message("training_step", step, {"epoch": 1, "train/loss": 1 / step}, time)


def test_plain_lines_are_thinned_and_give_the_time_left(capsys):
    reports = [report(51, 100.0), report(52, 100.1), report(60, 118.0), report(100, 118.1)]
    validation = Message("validation", 100, {"valid/loss": 0.25, "ranks": [1, 2]})
    feed(ConsoleSink(), started("a", 50, resumed=True, total_steps=100), *reports, validation, ended(100))
    assert capsys.readouterr().out.splitlines() == [
        "step 51/100  epoch 1  train/loss 0.019608",
        "step 60/100  epoch 1  train/loss 0.016667  0:01:20 left",
        "step 100/100  epoch 1  train/loss 0.01",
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
    assert "epoch 1  critic/loss 0.5  generator/loss 2" in screen.getvalue() and "penalty" not in screen.getvalue()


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
