"""The package that runs on the device: what it may import, its formats, and how it reads TensorRT's words."""

import ast
import io
import json
import math
import sys

import ml_dtypes
import numpy as np
import pytest
import stored_jobs
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from trtconform import Status
from trtconform.errors import InputError, PrecisionUnavailable, SetupError
from trtconform.target import archive, inspector, plan_files, shipping, wire
from trtconform.target.formats import Format
from trtconform.target.release import Release
from trtconform.target.tensors import Tensor

ONLY_ON_UNIX = {"fcntl", "resource", "pwd", "grp", "termios", "pty", "select"}
AFTER_PYTHON_3_8 = {"removeprefix", "removesuffix", "cache", "pairwise", "is_relative_to", "with_stem", "StrEnum"}


@pytest.mark.parametrize("path", shipping.files())
def test_a_shipped_file_needs_only_python_3_8_numpy_and_tensorrt(path):
    nodes = list(ast.walk(ast.parse(shipping.files()[path], feature_version=(3, 8))))
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    allowed = sys.stdlib_module_names - ONLY_ON_UNIX | {"numpy"}
    if path.endswith("reproducing.py"):  # a bug report on several ranks
        allowed |= {"mpi4py", "nccl"}
    assert {name.partition(".")[0] for name in modules} <= allowed
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    assert not {getattr(call.func, "attr", None) for call in calls} & AFTER_PYTHON_3_8
    assert not [call for call in calls if getattr(call.func, "id", None) == "zip" and call.keywords]


FORMATS = {
    "Row major linear FP32": "LINEAR",
    "Row major linear FP16 format (kLINEAR)": "LINEAR",
    "Channel major FP16 format where channel % 8 == 0": "HWC8",
    "Channel major FP32 format": "HWC",
    "Two wide channel vectorized row major FP16 format": "CHW2",
    "Thirty-two wide channel vectorized row major Int8 format": "CHW32",
    "Thirty-two wide channel vectorized row major FP16 format with 3 spatial dimensions": "CDHW32",
    "Half": "LINEAR",
}


@pytest.mark.parametrize("words", FORMATS)
def test_a_format_is_read_from_tensorrts_words(words):
    assert Format.described_as(words).name == FORMATS[words]


def test_a_format_that_is_not_understood_is_not_taken_for_linear():
    assert Format.described_as("Row major FP16 format where the row stride is a multiple of 64 bytes") is None
    assert Format.described_as("Some format of the future") is None


@given(hnp.array_shapes(min_dims=4, max_dims=4, max_side=11), st.sampled_from([2, 4, 8, 32]), st.booleans())
def test_each_value_lies_where_tensorrts_header_says(shape, width, channels_last):
    values = 1 + np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    layout = Format(width, channels_last)
    memory = layout.pack(Tensor.of(values))
    n, c, h, w = np.indices(shape)
    vectors = -(-shape[1] // width)
    if channels_last:
        found = memory.view(np.int32).reshape(shape[0], *shape[2:], vectors * width)[n, h, w, c]
    else:
        found = memory.view(np.int32).reshape(shape[0], vectors, *shape[2:], width)[n, c // width, h, w, c % width]
    assert np.array_equal(found, values)
    assert np.count_nonzero(memory.view(np.int32)) == values.size
    assert np.array_equal(layout.unpack("int32", shape, memory).numpy(), values)


@given(hnp.arrays(np.float32, hnp.array_shapes(min_dims=0, min_side=0)))
def test_bf16_is_rounded_as_ml_dtypes_does(values):
    rounded = Tensor.of(values).converted("bfloat16", "x").numpy()
    with np.errstate(invalid="ignore"):
        assert np.array_equal(rounded, values.astype(ml_dtypes.bfloat16).astype(np.float32), equal_nan=True)


def test_an_int64_input_becomes_int32_only_if_it_fits():
    assert Tensor.of(np.int64([-5, 2**31 - 1])).converted("int32", "ids").numpy().tolist() == [-5, 2**31 - 1]
    with pytest.raises(InputError, match="'ids' has values beyond int32"):
        Tensor.of(np.int64([2**31])).converted("int32", "ids")


LEAVES = st.none() | st.integers() | st.text() | st.binary() | st.floats(allow_nan=False)
KEYS = st.sampled_from(["tensor", "bytes", "object", "named", "recipe"]) | st.text()


@given(st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner)))
def test_plain_data_comes_through_the_pipe_unchanged(value):
    pipe = io.BytesIO()
    blobs = []
    wire.send(pipe, wire.encode(value, blobs), blobs)
    content, blobs = wire.receive(io.BytesIO(pipe.getvalue()))
    assert wire.decode(content, blobs.__getitem__) == value
    with pytest.raises(EOFError):
        wire.receive(io.BytesIO(pipe.getvalue()[:-1]))


def recorded_layers(recordings, run):
    return inspector.read_layers(archive.Archive(stored_jobs.FOLDER / f"cnn/{recordings}/{run}.zip")[0]["layers"])


@pytest.mark.parametrize(
    ("recordings", "run", "lowest"),
    [("tensorrt8", "fp32", None), ("tensorrt8", "fp16", "fp16"), ("rtx", "fp32", None), ("rtx", "bf16", "bf16")],
)
def test_the_inspectors_of_both_tensorrts_tell_the_precision(recordings, run, lowest):
    assert inspector.lowest_precision(recorded_layers(recordings, run)) == lowest


def test_the_inspector_tells_which_tensors_lie_between_layers_and_who_writes_them():
    layers = recorded_layers("tensorrt8", "fp16")
    assert inspector.tensors_between(layers, ["conv1", "relu1", "conv2", "sum", "relu2"]).keys() == {"relu1", "relu2"}
    assert inspector.writers(layers)["relu2"] == "conv2 + sum + relu2"
    assert inspector.read_layers('{"Layers": ["conv1", "conv2"]}') == []


def test_a_bare_nan_is_a_number_and_one_in_a_name_is_text():
    parsed = inspector.parse_json(r'{"inf \" nan": [-nan, nan(ind), -inf, inf, 1e-3]}')
    assert json.dumps(parsed) == r'{"inf \" nan": [NaN, NaN, -Infinity, Infinity, 0.001]}'


@given(st.dictionaries(st.text(), st.integers()), st.binary())
def test_a_plan_is_found_behind_ultralytics_metadata_and_a_bare_one_stays_whole(metadata, rest):
    plan = b"ftrt" + rest
    assert plan_files.split(plan_files.joined(metadata, plan)) == (metadata, plan)
    assert plan_files.split(plan) == ({}, plan)


def test_renamed_tensors_are_paired_by_their_order():
    assert plan_files.paired("input", ["a", "mask", "b"], ["mask", "x", "y"]) == {"a": "x", "mask": "mask", "b": "y"}
    with pytest.raises(InputError, match="Give its own model"):
        plan_files.paired("input", ["a", "b"], ["x"])


@pytest.mark.parametrize(
    ("version", "precision", "capability", "words"),
    [
        ("8.5.3.1", "bf16", "9.0", "TensorRT 8.5.3.1 has no bf16"),
        ("10.3.0", "bf16", "7.5", "compute capability 8.0"),
        ("10.3.0", "fp8", "8.7", "compute capability 8.9"),
        ("8.5.2", "int8", "5.3", "compute capability 6.1"),
    ],
)
def test_a_precision_that_the_release_or_the_gpu_lacks_is_refused(version, precision, capability, words):
    with pytest.raises(PrecisionUnavailable, match=words):
        Release("tensorrt", version).require_precision(precision, capability)
    Release("tensorrt", "10.13.0").require_precision(precision, "12.0")


@pytest.mark.parametrize(
    ("module", "version", "weak"),
    [("tensorrt", "8.6.1", False), ("tensorrt", "11.0.0", True), ("tensorrt_rtx", "1.6.1", True)],
)
def test_a_typing_that_the_release_lacks_is_refused(module, version, weak):
    Release(module, version).require_typing(weak=not weak)
    with pytest.raises(SetupError, match="builds no"):
        Release(module, version).require_typing(weak=weak)


@pytest.mark.builder
@pytest.mark.parametrize(
    ("messages", "failure"),
    [
        (["Skipping tactic 0 with UNSUPPORTED_STATE", "Cuda Runtime (out of memory)"], Status.BUILD_ERROR),
        (["Skipping tactic 3: not supported", "Could not find any implementation for node a"], Status.BUILD_ERROR),
        (["Internal Error (this type is not supported)"], Status.UNSUPPORTED),
    ],
)
def test_a_build_that_runs_out_of_memory_is_not_called_unsupported(messages, failure):
    from trtconform.target.building import failure_of

    assert failure_of(messages) == failure
