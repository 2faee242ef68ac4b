"""Training in a real Jupyter kernel, as docs/notebooks.md describes it."""

import re
from pathlib import Path

import nbformat
import pytest
from jupyter_client import KernelManager
from nbclient import NotebookClient

from tests.distributed.harness import environment

SET_UP = """
import os, signal, sys, time
import torch
from camshaft import Engine, Events, Every, Loader, Loss, TrainStep
from camshaft.handlers import Checkpoint, EventBus, GracefulStop, GradientSync, Validate
from camshaft.sinks import ConsoleSink, MemorySink

def make(*handlers, term="size", **options):
    model = torch.nn.Linear(4, 1)
    def loss(prediction, target):
        return Loss((prediction - target).square().mean(), **{term: prediction.mean()})
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.01), loss))
    return engine.attach(*handlers, EventBus(ConsoleSink(min_seconds=0, **options), history, when=Every(steps=2)))

def interrupt(engine, step):
    engine.add_event_handler(Events.OPTIMIZER_STEPPED(once=step), lambda: signal.raise_signal(signal.SIGINT))
    return engine

data, history = [(torch.ones(2, 4), torch.ones(2, 1))] * 20, MemorySink()
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    manager = KernelManager(kernel_name="python3", ip="127.0.0.1")
    client = NotebookClient(nbformat.v4.new_notebook(), manager, allow_errors=True, timeout=200)

    def run_cell(code):
        client.nb.cells.append(cell := nbformat.v4.new_code_cell(code))
        return client.execute_cell(cell, len(client.nb.cells) - 1).outputs

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(folder / "ipython"))
        # Or the ranks would meet at the address of the machine's name.
        patch.setenv("GLOO_SOCKET_IFNAME", environment()["GLOO_SOCKET_IFNAME"])
        patch.setenv("PET_LOCAL_ADDR", "127.0.0.1")
        with client.setup_kernel(cwd=str(folder), cleanup_kc=True):
            assert not run_cell(SET_UP)
            yield run_cell


def printed(outputs, name="stdout"):
    return "".join(each.text for each in outputs if each.get("name") == name)


def displayed(outputs):
    return [each.data for each in outputs if each.output_type == "display_data"]


def errors(outputs):
    return [each.ename for each in outputs if each.output_type == "error"]


@pytest.mark.parametrize("widgets", ["sys.modules['ipywidgets'] = None", "import ipywidgets"], ids=["bare", "widgets"])
def test_progress_is_one_output_that_is_replaced_in_place(kernel, widgets):
    assert not kernel(f"sys.modules.pop('ipywidgets', None)\n{widgets}")
    outputs = kernel("make(Validate(data[:1])).run(data, max_epochs=2);")
    (progress,) = displayed(outputs)
    assert re.fullmatch(r"step 40/40  epoch 2  loss \S+  size \S+  lr 0.01  \S+ steps/s", progress["text/plain"])
    assert f'<progress value="40" max="40"></progress> {progress["text/plain"]}<' in progress["text/html"]
    assert [re.sub(r" [-.e\d]{3,}", "", line) for line in printed(outputs).splitlines()] == [
        "step 20/40  valid/loss  valid/size",
        "step 40/40  valid/loss  valid/size",
        "finished at step 40: the maximum was reached",
    ]
    assert not printed(outputs, "stderr") and not errors(outputs)


def test_a_name_is_no_html_and_a_stream_has_no_bar(kernel):
    (progress,) = displayed(kernel(r"make(term='<b>\x1b').run(iter(data));"))
    assert r"&lt;b&gt;\x1b" in progress["text/html"] and "<progress" not in progress["text/html"]


def test_a_stream_that_is_given_gets_plain_lines(kernel):
    outputs = kernel("make(stream=sys.stdout).run(data);")
    assert not displayed(outputs) and printed(outputs).count("loss") == 10 and "\x1b" not in printed(outputs)


def test_captured_output_is_plain_lines(kernel):
    assert not kernel("%%capture captured\nstate = make().run(data)")
    assert printed(kernel("print(captured.stdout.count('loss'), captured.outputs)")) == "10 []\n"


def test_a_cell_that_is_run_again_has_its_own_bar_and_goes_on_from_the_checkpoint(kernel):
    first = kernel("engine = make(Checkpoint('again'))\nengine.run(data);")
    second = kernel("engine.run(data);")
    third = kernel("engine.run(data, max_epochs=2);")
    assert "nothing to train" in printed(second, "stderr") and not displayed(second)
    assert [displayed(each)[0]["text/plain"][:10] for each in (first, third)] == ["step 20/20", "step 40/40"]


def test_an_interrupt_with_graceful_stop_saves_and_the_next_run_goes_on(kernel):
    stopped = kernel("engine = interrupt(make(Checkpoint('stop'), GracefulStop()), 7)\nengine.run(data);")
    assert "saved stop/step_00000007" in printed(stopped) and "stopped at step 7" in printed(stopped)
    assert errors(stopped) == ["KeyboardInterrupt"]
    assert "finished at step 20" in printed(kernel("engine.run(data);"))
    assert printed(kernel("print([row['step'] for row in history.rows[-3:]])")) == "[16, 18, 20]\n"


def test_a_bare_interrupt_leaves_the_kernel_fit_for_another_run(kernel):
    stopped = kernel("engine = interrupt(make(Checkpoint('bare', Every(steps=5))), 7)\nengine.run(data);")
    assert errors(stopped) == ["KeyboardInterrupt"] and "last one saved is step 5" in printed(stopped, "stderr")
    again = kernel("make(Checkpoint('bare', Every(steps=5))).run(data);")
    assert "resumes from" in printed(again) and "finished at step 20" in printed(again)


RANKS = """
def train(rank):
    torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/meeting", rank=rank, world_size=2)
    make(GradientSync()).run(Loader([(torch.ones(4), torch.ones(1))] * 40, 1))

torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
"""


def test_forked_ranks_and_shell_commands_write_over_one_line(kernel):
    kernel(f"%%writefile train.py\n{SET_UP}\nmake().run(data)")
    for outputs in (kernel(RANKS), kernel("!{sys.executable} train.py")):
        progress, ending = printed(outputs).rstrip().split("\n")
        assert progress.count("\rstep ") == 10 and "\x1b" not in progress and ending.startswith("finished at step 20")


def test_the_cells_of_the_page_run_in_order(kernel):
    page = (Path(__file__).parents[2] / "docs" / "notebooks.md").read_text()
    kernel("os.environ['PATH'] = os.path.dirname(sys.executable) + os.pathsep + os.environ['PATH']")
    kernel("os.environ['PET_STANDALONE'] = '1'")  # so that any release of torchrun takes a free port
    train, plot, write, ranks = map(kernel, re.findall(r"^```py(?:thon)?\n(.*?)^```", page, re.DOTALL | re.MULTILINE))
    kernel(SET_UP)  # the page uses some of the same names
    assert not errors(train + plot + write + ranks)
    assert len(displayed(train)) == 1 and "saved runs/notebook/step_00000120  (best so far)" in printed(train)
    assert "image/png" in displayed(plot)[0]
    assert "finished at step 75" in printed(ranks)
