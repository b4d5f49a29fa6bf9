"""The contract check names the one rule that a plugin breaks. Without a GPU the plugins work in host memory."""

import contextlib
import itertools
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trtconform import Plugin, Rule, Status, check_plugin, seeded
from trtconform.backends import machine
from trtconform.errors import InputError, Nonconforming
from trtconform.processes.executor import Executor
from trtconform.tools.contract import formats, life_cycle

pytestmark = pytest.mark.builder
DEVICE = "cuda" if machine.gpus() else "cpu"
SAMPLES = [(seeded.normal("x", shape),) for shape in ((4, 3, 8, 8), (1, 3, 1, 1), (2, 3, 5, 7))]
NEED_STREAMS = {Rule.STREAM, Rule.TWO_CONTEXTS, Rule.CUDA_GRAPH}
gpu = pytest.mark.gpu


def ramp(x, factor):
    return x * factor + np.arange(3, dtype=x.dtype)[:, None, None]


def prepare():
    """These plugins leak at every change of shape or at none, so a short look for leaks is enough."""
    life_cycle.prepare()
    if DEVICE == "cpu":
        sys.modules["trtconform.tools.contract.leaks"]._WINDOW_SECONDS = 0.01


@pytest.fixture(scope="module")
def two_executors():
    with Executor(prepare=prepare) as first, Executor(prepare=prepare) as second:
        first.warm_up = second.warm_up = lambda: None
        yield [first, second]


@pytest.fixture
def kept_workers(two_executors, monkeypatch):
    """Spares each check the import of torch in two new processes."""
    executors = itertools.cycle(two_executors)
    monkeypatch.setattr("trtconform.tools.contract.check.Executor", lambda **_: contextlib.nullcontext(next(executors)))


def check(name, samples=SAMPLES, fields=None, reference=ramp, **options):
    plugin = Plugin(name, creator=f"rule_breakers:NamedCreatorOf{name}", reference=reference)
    report = check_plugin(plugin, samples, fields or {"factor": 2.5}, precision="fp16", device=DEVICE, **options)
    print(report)
    return report


@pytest.mark.parametrize(
    ("name", "unchecked"),
    [("CorrectInPlace", set()), ("CorrectLikeTheSamples", {Rule.CUDA_GRAPH}), ("CorrectV2", {Rule.ALIASING})],
)
def test_an_correct_plugin_keeps_every_rule(kept_workers, name, unchecked):
    report = check(name)
    assert report.passed
    assert 0 < report.headroom < 1
    left_out = {rule for rule, reason in report.not_checked.items() if "another process" not in reason}
    assert left_out == unchecked | (NEED_STREAMS if DEVICE == "cpu" else set())
    assert ("cannot be captured" in str(report)) == (DEVICE == "cuda" and Rule.CUDA_GRAPH in unchecked)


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
    ("KeepsItsFirstInput", Rule.NEW_DATA, "after a run on other data in the same buffers"),
    ("KeepsItsFirstAddresses", Rule.NEW_DATA, "at new addresses"),
    pytest.param("SharesItsScratch", Rule.TWO_CONTEXTS, "right alone, but beside another", marks=gpu),
    pytest.param("SwapsItsSumsOnTheHost", Rule.CUDA_GRAPH, "in replay 2", marks=gpu),
    ("SerializesOneDigitV2", Rule.SERIALIZATION, "made from its serialized fields"),
    ("Raises", Rule.LIFE_CYCLE, "no kernel for this"),
]


def test_every_rule_has_a_breaker():
    assert {getattr(each, "values", each)[1] for each in BREAKERS} == set(Rule)


@pytest.mark.parametrize(("name", "rule", "words"), BREAKERS, ids=[getattr(e, "values", e)[0] for e in BREAKERS])
def test_the_broken_rule_is_named(kept_workers, name, rule, words):
    report = check(name)
    if name == "NeverFreesDeviceMemory" and "another process" in str(report) and words not in str(report):
        pytest.skip("another process changed the GPU's memory")
    assert list(report.broken) == [rule]
    assert words in report.broken[rule] and f"breaks the rule '{rule}'" in str(report)


@pytest.mark.slow
def test_data_that_all_instances_keep_is_found_with_a_third_process():
    assert "right as the first run of a process" in check("RemembersEachShapeForGood").broken[Rule.NEW_DATA]


ROWS = [(seeded.normal("x", (rows, 4)), np.arange(count)[::-1] % rows) for rows, count in ((1, 1), (5, 3), (9, 20))]


@gpu
def test_integers_too_are_read_only_in_the_order_of_the_stream(kept_workers):
    assert check("Rows", ROWS, reference=lambda x, indices: x[indices]).passed
    assert list(check("ReadsItsIndicesEarly", ROWS, reference=lambda x, indices: x[indices]).broken) == [Rule.STREAM]


def positives(x, first):
    found = x[: first[0]][x[: first[0]] > 0]
    return found, np.array(len(found))


@pytest.mark.parametrize(
    ("name", "broken"), [("Positives", []), ("CountsOneTooMany", [Rule.VALUES]), ("BoundsItsSizeTooLow", [Rule.SHAPES])]
)
def test_shape_inputs_and_sizes_that_depend_on_the_data(kept_workers, name, broken):
    samples = [(seeded.normal("x", (size,)), np.array([first])) for size, first in ((8, 6), (40, 33), (64, 64))]
    assert list(check(name, samples, reference=positives, shape_inputs=[1]).broken) == broken


def test_one_shape_is_not_enough_for_some_rules(kept_workers):
    assert {Rule.SHAPES, Rule.LEAKS} < set(check("CorrectInPlace", SAMPLES[:1]).not_checked)


def test_bad_requests_are_refused(kept_workers):
    with pytest.raises(InputError, match="names no field 'typo'"):
        check("Correct", fields={"factor": 2.0, "typo": 1})
    with pytest.raises(InputError, match="at least one sample"):
        check("Correct", [])
    with pytest.raises(InputError, match="no Plugin with a reference"):
        check_plugin(Plugin("Ramp"), SAMPLES, device=DEVICE)
    with pytest.raises(InputError, match=r"reference of Correct version 1 raised TypeError.*factor"):
        check("Correct", fields={"other": 1})


def test_a_crash_breaks_the_rule_of_its_step(kept_workers, two_executors):
    """This and the hang come last, and each ends one of the two workers."""
    report = check("Crashes")
    two_executors.reverse()
    assert list(report.broken) == [Rule.LIFE_CYCLE]
    assert "killed by SIGSEGV" in report.broken[Rule.LIFE_CYCLE]


def test_a_hang_is_a_timeout_and_breaks_no_rule(kept_workers):
    report = check("Hangs", timeout=1 if DEVICE == "cpu" else 10)
    assert "did not finish" in report.timed_out
    assert not (report.passed or report.broken or report.kept)
    with pytest.raises(Nonconforming) as raised:
        report.require()
    assert raised.value.failure == Status.TIMED_OUT


@given(st.sampled_from(list(formats.LAYOUTS)), st.tuples(*5 * [st.integers(1, 5)]), st.integers(1, 40))
def test_a_layout_puts_each_element_where_tensorrt_documents(name, sizes, channels):
    spatial, vector, channels_last, _ = formats.LAYOUTS[name]
    shape = (sizes[0], channels, *sizes[1 : 1 + spatial])
    array = np.arange(1, np.prod(shape) + 1).reshape(shape)
    packed, groups = formats.pack(array, name), -(-channels // vector)
    n, c, *place = (size - 1 for size in shape)
    if channels_last:
        assert packed.reshape(shape[0], *shape[2:], groups * vector)[n, *place, c] == array.max()
    else:
        assert packed.reshape(shape[0], groups, *shape[2:], vector)[n, c // vector, *place, c % vector] == array.max()
    count, places = formats.places(shape, name)
    assert count == packed.size and np.array_equal(packed[places], array.reshape(-1))
