"""The reference is in the docstrings, so they must be whole and true."""

import doctest
import importlib
import inspect
import pydoc
import re
from pathlib import Path

import pytest

import camshaft
from tests.test_api import members, public_objects

OBJECTS = public_objects()
#: The engine calls these. `Handler`, `Step` and `Sink` describe them once for all subclasses.
HOOKS = re.compile(
    r"(load_)?state_dict|offered_\w+|on_attach|on_publish|settings|has_ended_run|keeps_shards_on_host"
    r"|train_batch|evaluate_batch|predict_batch|apply_update|receive|watch_model"
    r"|reset|update|compute|forward|backward|extra_repr"
)
BASES = (camshaft.Handler, camshaft.Step, OBJECTS["camshaft.sinks.Sink"], OBJECTS["camshaft.kit.Passes"])
METHODS = {
    f"{name}.{method}": function
    for name, value in OBJECTS.items()
    if isinstance(value, type)
    for method, function in members(value)
    if value in BASES or not HOOKS.fullmatch(method)
}
ROOT = Path(camshaft.__file__).parents[1]
WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted((ROOT / "camshaft").rglob("*.py"))
    if ">>> " in path.read_text()
]


def section(text, *titles):
    found = re.search(rf"^(?:{'|'.join(titles)}):\n((?:(?: {{4}}.*)?\n)+)", inspect.cleandoc(text) + "\n", re.MULTILINE)
    return found[1].strip("\n") if found else ""


def code_of(value):
    """The function that takes the arguments, if camshaft defines one."""
    function = inspect.unwrap(value.__init__ if isinstance(value, type) else value)
    return function if inspect.isfunction(function) and function.__module__.startswith("camshaft") else None


@pytest.mark.parametrize("name", [*OBJECTS, *METHODS])
def test_the_docstring_has_each_argument_and_what_is_returned_and_raised(name):
    value = OBJECTS.get(name) or METHODS[name]
    text = value.__doc__ if name in OBJECTS else inspect.getdoc(value)
    assert text
    function = code_of(value)
    signature = inspect.signature(function) if function else inspect.Signature()
    arguments = getattr(value, "_fields", None) or set(signature.parameters) - {"self"}
    title = "Attributes" if hasattr(value, "_fields") else "Args"
    assert sorted(re.findall(r"^ {4}\**(\w+): \S", section(text, title), re.MULTILINE)) == sorted(arguments)
    if signature.return_annotation not in (None, "None", signature.empty):
        assert section(text, "Returns", "Yields") or "NoReturn" in str(signature.return_annotation)
    written = function and not function.__code__.co_filename.startswith("<")  # a dataclass's is generated
    if written and re.search(r"^\s+raise (?!NotImpl)|^\s+_?check_\w+\(", inspect.getsource(function), re.MULTILINE):
        assert section(text, "Raises")


@pytest.mark.parametrize("name", OBJECTS)
def test_the_docstring_has_an_example_of_its_subject(name):
    examples = doctest.DocTestParser().get_examples(section(OBJECTS[name].__doc__, "Examples"))
    assert any(OBJECTS[name].__name__ in example.source for example in examples)


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_the_examples_run_with_only_their_own_imports(module, tmp_path, monkeypatch):
    runner, report = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE), []
    module = importlib.import_module(module)
    for test in doctest.DocTestFinder().find(module, globs={"__name__": "__main__"}):
        if not any(test.docstring is value.__doc__ for value in OBJECTS.values()):
            test.globs = {**vars(module), **test.globs}  # the example of a method or a private helper
        (folder := tmp_path / test.name).mkdir()
        monkeypatch.chdir(folder)
        runner.run(test, out=report.append)
    assert runner.tries
    assert not report, "".join(report)


@pytest.mark.parametrize("name", [name for name, value in OBJECTS.items() if isinstance(value, type)])
def test_help_shows_no_listener_and_explains_each_property(name):
    shown = pydoc.render_doc(OBJECTS[name], renderer=pydoc.plaintext)
    for key, member in inspect.getmembers(OBJECTS[name]):
        if hasattr(member, "camshaft_events"):
            assert not re.search(rf"^ \|  {key}\(", shown, re.MULTILINE)
        elif isinstance(member, property) and not key.startswith("_") and "camshaft" in str(member.fget.__module__):
            assert inspect.getdoc(member), key
