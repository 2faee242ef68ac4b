import re
import runpy
from pathlib import Path
from unittest import mock

import ignite.engine
import pytest
import torch

from camshaft.handlers import GuardNonFinite
from tests.benchmarks import guards, tables

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {
    f"{page.name}-{index}": code
    for page in PAGES
    for index, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
}


@pytest.mark.parametrize("block", BLOCKS)
def test_the_code_runs(block):
    Path("block.py").write_text(BLOCKS[block])
    names = runpy.run_path("block.py", run_name="__main__")
    for engine in [value for value in names.values() if isinstance(value, ignite.engine.Engine)]:
        assert engine.state.iteration > 0


def test_the_links_of_the_readme_lead_somewhere():
    """`make docs` checks those of the other pages."""
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[0].read_text()):
        target = ROOT / (file or "README.md")
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_each_benchmark_has_its_table_and_can_write_it():
    names = [name for name in tables.MODULES if name not in tables.ON_REQUEST]
    before = tables.PAGE.read_text()
    assert sorted(re.findall(r"<!-- (?!end )(\w+) -->", before)) == sorted(names)
    assert all("| Work, on " in tables.place_of(name).search(before)[0] for name in names)
    (page := Path("page.md")).write_text(before)
    tables.write("crps_speed", [r"| \1 |"], page)
    heading = tables.HEADING.replace("Work", f"Work, on {tables.processor()}")
    old = tables.place_of("crps_speed").search(before)[0]
    assert page.read_text() == before.replace(old, f"\n{heading}\n| \\1 |\n\n")


def test_the_benchmark_of_the_guards_can_switch_one_on_and_off():
    """It reaches into the engine's lists of listeners, and nothing else runs a benchmark."""
    guard = GuardNonFinite()
    with mock.patch("torch._foreach_norm", wraps=torch._foreach_norm) as measure:
        assert len(guards.timed_steps(guards.convolutions, "cpu", 1, [None, guard, None, None, guard], [])) == 5
    assert measure.call_count == 2
