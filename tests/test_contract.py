"""The contract check names the one rule that a plugin breaks. Without a GPU the plugins work in host memory."""

import contextlib
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trtconform import Plugin, Rule, check_plugin, seeded
from trtconform.backends import machine
from trtconform.errors import InputError
from trtconform.execution.executor import Executor
from trtconform.tools.contract import layouts, life_cycle

pytestmark = pytest.mark.builder
DEVICE = "cuda" if machine.gpus() else "cpu"
SAMPLES = [(seeded.normal("x", shape),) for shape in ((4, 3, 8, 8), (1, 3, 1, 1), (2, 3, 5, 7))]
gpu = pytest.mark.gpu


def ramp(x, factor):
    return x * factor + np.arange(3, dtype=x.dtype)[:, None, None]


@pytest.fixture(scope="module")
def two_executors():
    with Executor(prepare=life_cycle.prepare) as first, Executor(prepare=life_cycle.prepare) as second:
        yield first, second


@pytest.fixture
def kept_workers(request, monkeypatch):
    """Spares each check the import of torch in two new processes. Not on a GPU, where a fault spoils its process."""
    if DEVICE == "cpu":
        executors = itertools.cycle(request.getfixturevalue("two_executors"))
        monkeypatch.setattr(
            "trtconform.tools.contract.check.Executor", lambda **_: contextlib.nullcontext(next(executors))
        )


def check(name, samples=SAMPLES, fields=None, **options):
    plugin = Plugin(name, creator=f"rule_breakers:NamedCreatorOf{name}", reference=ramp)
    report = check_plugin(plugin, samples, fields or {"factor": 2.5}, precision="fp16", device=DEVICE, **options)
    print(report)
    return report


@pytest.mark.parametrize("name", ["HonestInPlace", "HonestLikeTheSamples"])
def test_an_honest_plugin_keeps_every_rule(name):
    report = check(name)
    assert report.passed
    assert 0 < report.headroom < 1
    assert set(report.not_checked) == ({Rule.STREAM} if DEVICE == "cpu" else set())


BREAKERS = [
    ("ForgetsAField", Rule.SERIALIZATION, "serialized fields (none)"),
    ("SerializesAHandle", Rule.FRESH_PROCESS, "serialized fields (handle)"),
    ("ClonesWithoutFields", Rule.EQUAL_CLONE, "field 'factor' was [2.5] and is [1.]"),
    ("SharesItsShape", Rule.INDEPENDENT_CLONE, "after the clone ran"),
    ("DeclaresSquareImages", Rule.SHAPES, "declares [(2, 3, 5, 5)], and the reference gives [(2, 3, 5, 7)]"),
    ("KeepsItsFirstShape", Rule.SHAPES, "right in a new instance"),
    ("DeclaresFloat", Rule.TYPES, "declared FLOAT, and is right only when read as HALF"),
    ("AcceptsAnyFormat", Rule.FORMATS, "accepts inputs as ['CHW2']"),
    ("HasAWrongTactic", Rule.VALUES, "with tactic 2"),
    pytest.param("UsesTheDefaultStream", Rule.STREAM, "when its stream is busy", marks=gpu),
    pytest.param("ClearsOnAnotherStream", Rule.STREAM, "when its stream is busy", marks=gpu),
    ("SkipsTheLastElement", Rule.WRITES_ALL, "1 of 3 were never written, the first at [0, 2, 0, 0]"),
    ("WritesPastItsOutput", Rule.BOUNDS, "2 bytes changed after output 0"),
    ("AsksForTooLittleWorkspace", Rule.BOUNDS, "after the workspace"),
    pytest.param("WritesToNowhere", Rule.BOUNDS, "illegal memory access", marks=gpu),
    ("ScalesItsInput", Rule.INPUTS, "bytes of input 0 changed"),
    ("OverwritesItsAlias", Rule.ALIASING, "right with separate buffers"),
    ("AddsToItsWorkspace", Rule.DIRTY_MEMORY, "right in zeroed memory"),
    ("KeepsEveryBuffer", Rule.LEAKS, "bytes a change"),
    pytest.param("NeverFreesDeviceMemory", Rule.LEAKS, "GPU memory grew", marks=gpu),
    ("Raises", Rule.LIFE_CYCLE, "no kernel for this"),
    ("Crashes", Rule.LIFE_CYCLE, "killed by SIGSEGV"),
]


def test_every_rule_has_a_breaker():
    assert {getattr(each, "values", each)[1] for each in BREAKERS} == set(Rule)


@pytest.mark.parametrize(("name", "rule", "words"), BREAKERS, ids=[getattr(e, "values", e)[0] for e in BREAKERS])
def test_the_broken_rule_is_named(kept_workers, name, rule, words):
    report = check(name)
    assert list(report.broken) == [rule]
    assert words in report.broken[rule] and f"breaks the rule '{rule}'" in str(report)


def test_a_hang_ends_and_leaves_the_other_rules_unchecked():
    report = check("Hangs", timeout=2 if DEVICE == "cpu" else 30)
    assert "did not finish" in report.broken[Rule.LIFE_CYCLE] and not report.kept


def test_one_shape_is_not_enough_for_some_rules(kept_workers):
    assert {Rule.SHAPES, Rule.LEAKS} < set(check("HonestInPlace", SAMPLES[:1]).not_checked)


def test_bad_requests_are_refused(kept_workers):
    with pytest.raises(InputError, match="names no field 'typo'"):
        check("Honest", fields={"factor": 2.0, "typo": 1})
    with pytest.raises(InputError, match="at least one sample"):
        check("Honest", [])
    with pytest.raises(InputError, match="no Plugin with a reference"):
        check_plugin(Plugin("Ramp"), SAMPLES, device=DEVICE)
    with pytest.raises(InputError, match=r"reference of Honest version 1 raised TypeError.*factor"):
        check("Honest", fields={"other": 1})


@given(st.sampled_from(list(layouts.LAYOUTS)), st.tuples(*5 * [st.integers(1, 5)]), st.integers(1, 40))
def test_a_layout_puts_each_element_where_tensorrt_documents(name, sizes, channels):
    spatial, vector, channels_last, _ = layouts.LAYOUTS[name]
    shape = (sizes[0], channels, *sizes[1 : 1 + spatial])
    array = np.arange(1, np.prod(shape) + 1).reshape(shape)
    packed, groups = layouts.pack(array, name), -(-channels // vector)
    n, c, *place = (size - 1 for size in shape)
    if channels_last:
        assert packed.reshape(shape[0], *shape[2:], groups * vector)[n, *place, c] == array.max()
    else:
        assert packed.reshape(shape[0], groups, *shape[2:], vector)[n, c // vector, *place, c % vector] == array.max()
    count, places = layouts.places(shape, name)
    assert count == packed.size and np.array_equal(packed[places], array.reshape(-1))
