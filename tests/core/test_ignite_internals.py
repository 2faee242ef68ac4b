"""Contract tests: what camshaft relies on of ignite's private names, shown on ignite alone."""

import re
import weakref
from pathlib import Path

import pytest
from ignite.engine import Engine, Events

import camshaft


def step(engine, batch):
    return batch


def test_listeners_are_triples_in_a_list_by_event():
    engine = Engine(step)
    engine.add_event_handler(Events.STARTED, step, 1)
    ((function, args, kwargs),) = engine._event_handlers[Events.STARTED]
    assert (function, args[1:], kwargs) == (step, (1,), {})
    assert type(args[0]) is weakref.ref and args[0]() is engine
    assert engine._process_function is step
    assert Events.STARTED in engine._allowed_events


def test_a_filter_keeps_attributes_and_a_parent():
    def listener():
        pass

    listener.mark = 1
    engine = Engine(step)
    engine.add_event_handler(Events.ITERATION_COMPLETED(every=2), listener)
    wrapper = engine._event_handlers[Events.ITERATION_COMPLETED][0][0]
    assert wrapper.mark == 1 and wrapper._parent() is listener


def test_the_loop_takes_a_given_iterator_and_position():
    engine, seen = Engine(lambda engine, batch: seen.append(batch)), []
    engine.add_event_handler(
        Events.EPOCH_STARTED, lambda: vars(engine).update(_dataloader_iter=iter("ab"), _init_iter=3)
    )
    engine.run(range(5))
    assert seen == ["a", "b"]


@pytest.mark.parametrize("name", ["_internal_run", "_is_done", "_setup_dataloader_iter", "_handle_exception"])
def test_the_loop_calls_these_through_the_instance(name):
    def replacement(*args):
        raise LookupError(name)

    engine = Engine(lambda engine, batch: 1 / 0)
    setattr(engine, name, replacement)
    with pytest.raises(LookupError, match=name):
        engine.run([1])


def test_a_paused_loop_keeps_its_generator():
    engine = Engine(lambda engine, batch: engine.interrupt())
    engine.run([1, 2])
    assert engine._internal_run_generator is not None


def test_no_other_module_uses_them():
    names = {name for name in [*dir(Engine), *vars(Engine(step))] if re.fullmatch("_[a-z_]+[a-z]", name)} - {
        "_abc_impl"
    }
    pattern = re.compile(rf"\.({'|'.join(names)})\b")
    users = [path.name for path in Path(camshaft.__file__).parent.rglob("*.py") if pattern.search(path.read_text())]
    assert users == ["ignite_internals.py"]
