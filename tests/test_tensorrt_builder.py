"""Real TensorRT builds, which need no GPU, and what stands around them."""

import re

import ml_dtypes
import numpy as np
import pytest
import zoo

from trtconform import Case, GraphBuilder, Precision, ShapeRange
from trtconform._util import tensors
from trtconform._util.cache import Cache
from trtconform.backends import machine
from trtconform.errors import BuildError, InputError, NeedsGpu, SetupError
from trtconform.execute.building import build_plan
from trtconform.graph.loading import load_graph
from trtconform.model.settings import BuilderSettings
from trtconform.prepare.build import prepare_build
from trtconform.processes.world import World
from trtconform.runner.builders import plan_for

pytestmark = pytest.mark.builder


@pytest.fixture
def build(tmp_path):
    from trtconform.backends.tensorrt.builder import TensorRTBuilder

    builder = TensorRTBuilder(Cache(tmp_path))

    def build(operator="Mul", weight=2.0, longest=8, precision=Precision.FP32, **options):
        op = GraphBuilder("one")
        op(operator, op.input("x", ["n"]), weight, name="y")
        case = Case(
            "one", op.model({"y": ["n"]}), profiles=[{"x": ShapeRange((1,), (4,), (longest,))}] if longest else []
        )
        return build_plan(builder, prepare_build(case, precision, World(), **options), World())

    return build


def test_a_plan_is_cached_under_everything_that_decides_it(build, monkeypatch):
    first, again = build(), build()
    assert (first.record.origin, again.record.origin) == ("built", "cache")
    assert first.plan.data == again.plan.data and first.record.build_seconds > 0
    for change in ({"weight": 3.0}, {"longest": 9}, {"precision": Precision.BF16}, {"workspace": 1 << 20}):
        assert build(**change).record.origin == "built"
    monkeypatch.setenv("TRTCONFORM_TF32", "1")
    assert build(precision=Precision.BF16).record.origin == "built"
    monkeypatch.setattr("trtconform.backends.machine.driver_version", lambda: "99")
    assert build(precision=Precision.BF16).record.origin == "built"


def test_a_parser_error_names_the_node_and_is_said_once(build):
    with pytest.raises(BuildError, match=r"(?s)parser refused.*node 'y' \(NoSuchOp\)") as refusal:
        build("NoSuchOp")
    assert len(re.findall("Plugin not found|is not supported", str(refusal.value))) == 1
    assert sum("NoSuchOp" in line for line in str(refusal.value).splitlines()) == 1


def test_builder_errors_bring_the_log(build):
    with pytest.raises(BuildError, match=r"(?s)could not build the graph.*log:.*\[error\]"):
        build(weight=[1.0] * 3)


def test_a_dynamic_input_needs_a_range(build):
    with pytest.raises(InputError, match=r"input 'x' has the dynamic shape .* ShapeRange"):
        build(longest=0)


def test_tf32_is_refused_in_a_process_that_has_it_off(build):
    with pytest.raises(SetupError, match="TF32 switched off"):
        build(precision=Precision.TF32)


@pytest.mark.skipif(not (machine.tensorrt_version() or "").startswith("1.7"), reason="needs TensorRT-RTX 1.7's plugins")
def test_a_plugins_source_is_part_of_the_key(tmp_path, monkeypatch):
    from trtconform.backends.tensorrt.builder import _plugin_versions
    from trtconform.target.compat import trt

    source = tmp_path / "my_plugin.py"
    source.write_text(
        "from trtconform.target.compat import trt\n"
        "class Creator(trt.IPluginCreatorV3One):\n"
        "    def __init__(self):\n"
        "        trt.IPluginCreatorV3One.__init__(self)\n"
        "        self.name, self.plugin_version, self.plugin_namespace = 'Mine', '1', ''\n"
        "        self.field_names = trt.PluginFieldCollection([])\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    creator = __import__("my_plugin").Creator()
    assert trt.get_plugin_registry().register_creator(creator, "")
    try:
        op = GraphBuilder("plugin")
        op("Mine", op.input("x", [1]), name="y")
        before = _plugin_versions(load_graph(op.model({"y": [1]})))
        source.write_text(source.read_text() + "# edited\n")
        after = _plugin_versions(load_graph(op.model({"y": [1]})))
    finally:
        trt.get_plugin_registry().deregister_creator(creator)
    assert before[0][:2] == after[0][:2] == ["Mine", "1"] and before != after


def test_there_is_a_buffer_for_every_tensorrt_type():
    from trtconform.backends.tensorrt.types import DTYPES, from_target, to_target
    from trtconform.target.buffers import Buffer
    from trtconform.target.compat import trt

    assert set(trt.DataType.__members__) <= set(DTYPES)
    for name, dtype in DTYPES.items():
        values = np.array([[1, 2, 4], [4, 1, 2], [2, 2, 1]]).astype(dtype)
        buffer = Buffer(dtype.name, (3, 3), None)
        assert buffer.size == (5 if name in ("INT4", "FP4") else 9 * dtype.itemsize)
        if buffer.size >= 9:
            assert tensors.count_unwritten(from_target(buffer.read())) == 9
        buffer.write(to_target(values))
        back = from_target(buffer.read())
        assert (back.dtype, back.tobytes()) == (dtype, values.tobytes())
    assert DTYPES["BF16"] == ml_dtypes.bfloat16


def test_nccl_types_and_defaults(monkeypatch):
    from trtconform.backends.tensorrt import nccl

    assert [nccl.nccl_type(name) for name in ("HALF", "BF16", "FP8", "BOOL")] == [
        "float16",
        "bfloat16",
        "uint8",
        "uint8",
    ]
    with pytest.raises(InputError, match="cannot carry INT4"):
        nccl.nccl_type("INT4")
    with pytest.raises(InputError, match="cannot be reduced"):
        nccl.nccl_type("FP8", reducing=True)
    monkeypatch.setattr("os.environ", environment := {"NCCL_RUNTIME_CONNECT": "1"})
    nccl.configure(World(), shared_gpu=False)
    assert environment == {"NCCL_RUNTIME_CONNECT": "1", "NCCL_GRAPH_REGISTER": "0"}


@pytest.mark.skipif(bool(machine.gpus()), reason="there is a GPU")
def test_a_build_that_needs_a_gpu_is_no_fault_of_the_graph():
    from trtconform.backends.choice import open_builder

    case = Case("mlp", zoo.mlp(3), builder=BuilderSettings(flags=("refit",)))
    with pytest.raises(NeedsGpu):
        plan_for(open_builder(), case, Precision.BF16)
