"""Fields, creators and libraries. A library stays in its process, so those tests start their own."""

import gc
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from projects import CHECKOUT

from trtconform import Case, Field, GraphBuilder, Library, Plugin, Precision, check_plugin, load_plugin, seeded
from trtconform.backends import machine
from trtconform.errors import InputError
from trtconform.plugins.fields import TYPES
from trtconform.plugins.plugin import field_values
from trtconform.runner.builders import plan_for

pytestmark = pytest.mark.builder


@given(st.sampled_from([kind for kind in TYPES if kind not in ("CHAR", "DIMS", "UNKNOWN")]), st.data())
def test_numbers_of_every_type_go_to_tensorrt_and_back(kind, data):
    from trtconform.backends.tensorrt.plugins.fields import from_tensorrt, to_tensorrt

    values = data.draw(st.lists(st.sampled_from([-6, -3, -1, 0, 1, 2, 4]), max_size=9))
    collection = to_tensorrt([Field.of("f", values, kind)])
    assert (collection[0].name, collection[0].type.name, collection[0].size) == ("f", kind, len(values))
    back = from_tensorrt(collection)["f"].value
    assert back.dtype == TYPES[kind] and back.astype(int).tolist() == values


def test_text_bytes_and_shapes_too_and_they_outlive_their_makers():
    from trtconform.backends.tensorrt.plugins.fields import from_tensorrt, to_tensorrt
    from trtconform.target.compat import trt

    assert {name: int(kind) for name, kind in trt.PluginFieldType.__members__.items()} == {
        name: number for number, name in enumerate(TYPES)
    }
    values = {"text": "größe", "raw": b"\0\1\0", "shapes": [(2, 3), (), (2**40,)]}
    fields = [Field.of(name, value, "DIMS" if name == "shapes" else None) for name, value in values.items()]
    collection = to_tensorrt([*fields, Field.of("big", np.arange(100_000))])
    del fields
    gc.collect()
    assert sum(np.full(100_000, 7).sum() for _ in range(9))  # takes the freed memory, if there is any
    assert collection[3].data.tolist() == list(range(100_000))
    assert {name: from_tensorrt(collection)[name].value for name in values} == values


@pytest.mark.parametrize(
    ("value", "kind", "words"),
    [
        (2**31, None, "INT32 cannot hold"),
        (1.5, "INT8", "INT8 cannot hold"),
        (8, "int4", "INT4 cannot hold"),
        ("a", "FLOAT32", "not of type FLOAT32"),
        (1, "INT7", "unknown type"),
        (np.uint16([1]), None, "which no field type has"),
        (9 * [1], "DIMS", "at most 8"),
    ],
)
def test_a_value_that_does_not_fit_its_field_is_refused(value, kind, words):
    with pytest.raises(InputError, match=words):
        Field.of("f", value, kind)


def creator_class(base, name, field_names=(), create=None):
    from trtconform.backends.tensorrt.plugins.fields import to_tensorrt

    def start(self):
        base.__init__(self)
        self.name, self.plugin_version, self.plugin_namespace = name, "1", ""
        self.field_names = to_tensorrt(Field.of(each, 0) for each in field_names)

    return type(name, (base,), {"__init__": start, "create_plugin": create})


def one_node(plugin, **fields):
    op = GraphBuilder("one")
    op.nodes.append(plugin.node([op.input("x", [2])], ["y"], **fields))
    return Case("one", op.model({"y": [2]}), plugins=[plugin])


def build(case):
    from trtconform.backends.tensorrt.builder import TensorRTBuilder

    return plan_for(TensorRTBuilder(), case, Precision.FP32)


def test_attributes_become_the_fields_that_tensorrts_parser_makes():
    from rule_breakers import Correct

    from trtconform.backends.tensorrt.plugins.creator import Creator
    from trtconform.backends.tensorrt.plugins.fields import from_tensorrt
    from trtconform.target.compat import trt

    seen = []
    values = {"a": 1, "b": 1.5, "c": "text", "d": [1, 2], "e": [0.1, 2.0], "f": np.float16([1, 2]), "g": np.int32([3])}
    make = creator_class(
        trt.IPluginCreatorV3One,
        "Ramp",
        values,
        lambda self, name, fields, phase: seen.append(fields and from_tensorrt(fields)) or Correct(),
    )
    case = one_node(Plugin("Ramp", creator=make), **values, unnamed=1)
    build(case)
    assert list(seen[0].values()) == Creator(make()).fields_from(field_values(case.graph.graph[0]))


def test_creators_are_registered_once_and_clashes_are_named():
    from trtconform.target import compat

    first, second = (creator_class(compat.trt.IPluginCreatorV3One, "Twice") for _ in range(2))
    for each in (first, first, first()):
        load_plugin(each)
    with pytest.raises(InputError, match="cannot be registered as Twice version 1"):
        load_plugin(second)
    with pytest.raises(InputError, match=r"no creator for acme::Twice version 2.*Registered: .*Twice version 1"):
        build(one_node(Plugin("Twice", "2", "acme")))
    with pytest.raises(InputError, match="is not a plugin creator"):
        load_plugin("os:getcwd")
    with pytest.raises(InputError, match=r"fixtures\.swiglu has no 'Creator'\. It has: .*GraphBuilder"):
        load_plugin("fixtures.swiglu:Creator")
    with pytest.raises(InputError, match="cannot import no_such_module"):
        load_plugin("no_such_module")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    from trtconform.target import compat

    path = tmp_path_factory.mktemp("a library") / "librepeat.so"
    name = "libtensorrt_rtx.so.1" if compat.IS_RTX else f"libnvinfer.so.{compat.VERSION.partition('.')[0]}"
    source = Path(__file__).with_name("plugin_library.cpp")
    subprocess.run(["g++", "-shared", "-fPIC", f'-DTENSORRT="{name}"', source, "-o", path, "-ldl"], check=True)
    return path


def test_a_library_is_loaded_once_and_its_faults_list_what_is_registered(library, project):
    (junk := library.with_name("junk.so")).write_text("no library")
    script = f"""
        import ctypes, pytest
        from trtconform import Library
        from trtconform import load_plugin
        path = {str(library)!r}
        for source in (Library(path, "initRepeat", "acme"), path + ":initRepeat:acme", path, Library(path)):
            load_plugin(source)
        assert ctypes.CDLL(path).initCalls() == 1
        for source, words in (
            ("missing.so", "cannot read .*missing.so"),
            ({str(junk)!r}, "cannot load .*junk.so"),
            (path + ":initNothing", "has no function 'initNothing'"),
            (path + ":refuse", "refuse of .* returned false"),
        ):
            with pytest.raises(Exception, match=words + ".*Registered: .*acme::Repeat version 1"):
                load_plugin(source)
    """
    assert project.run([sys.executable, "-c", textwrap.dedent(script)]).code == 0


def repeat(x, times):
    return np.concatenate([x] * times)


@pytest.mark.slow
def test_a_compiled_plugin_goes_through_the_contract_check(library):
    plugin, device = Plugin("Repeat", creator=Library(library), reference=repeat), "cuda" if machine.gpus() else "cpu"
    samples = [(seeded.normal("x", (rows, 5)),) for rows in (1, 7, 64)]
    report = check_plugin(plugin, samples, {"times": 3}, precision="bf16", device=device)
    assert report.passed and len(report.kept) >= 14, str(report)


USERS_TESTS = """
    import sys
    import numpy as np, pytest
    sys.path.insert(0, {checkout!r})
    from trtconform import GraphBuilder
    from trtconform import Case
    from trtconform import Plugin
    from trtconform import Sample
    from trtconform import seeded

    REPEAT = Plugin("Repeat", namespace="acme", reference=lambda x, times: np.concatenate([x] * times))

    def case(times):
        op = GraphBuilder("repeat")
        x = op("Relu", op.input("x", ["n", 4]))
        op.nodes.append(REPEAT.node([x], ["repeated"], times=times))
        op.nodes.append(REPEAT.node([op.constant(np.ones((1, 4)))], ["ones"], times=1))
        op("Add", op("Reshape", "repeated", op("Concat", [times], op("Shape", x), axis=0)), "ones", name="y")
        samples = [Sample(f"n{{n}}", {{"x": seeded.normal("x", (n, 4))}}, needs_golden=False) for n in (1, 9)]
        return Case("repeat", op.model({{"y": [times, "n", 4]}}), samples, plugins=[REPEAT])

    def test_crash(check_plugin):
        check_plugin(REPEAT, [np.ones((1, 4))], {{"times": 13}}, device={device!r})

    def test_crash_in_an_engine(build_engine):
        build_engine(case(13)).run(case(13).samples[0].inputs)

    def test_builds(build_plan):
        assert build_plan(case(3)).nbytes

    def test_runs(build_engine, golden):
        repeat = case(3)
        for sample in repeat.samples:
            golden.check(repeat, sample, build_engine(repeat).run(sample.inputs))
"""


def test_a_library_from_the_option_builds_and_runs_and_a_crash_costs_one_test(library, project):
    project.write("test_it.py", USERS_TESTS.format(checkout=str(CHECKOUT), device="cuda" if machine.gpus() else "cpu"))
    run = project.pytest("--plugin", f"{library}:initRepeat:acme", "--precision", "fp16")
    assert run.outcomes == {
        "test_crash[fp16]": "failed",
        "test_crash_in_an_engine[fp16]": "failed" if machine.gpus() else "passed",
        "test_builds[fp16]": "passed",
        "test_runs[fp16]": "passed",
    }
    assert "breaks the rule 'life cycle'" in run.output and "SIGABRT" in run.output
