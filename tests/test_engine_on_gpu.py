"""What only a real TensorRT engine on a GPU can show."""

import json
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from trtconform import GraphBuilder, Precision, ShapeRange, judge, seeded
from trtconform._util import tensors
from trtconform.errors import RunError
from trtconform.parallel.collectives import Collective
from trtconform.target import cuda
from trtconform.target.buffers import Buffer
from trtconform.target.formats import Format
from trtconform.target.tensors import Tensor

pytestmark = [pytest.mark.gpu, pytest.mark.ranks(1), pytest.mark.precisions("fp32")]


def one_node(operator, shape, dtype=np.float32, **attributes):
    op = GraphBuilder(operator.lower(), opset=23)
    op(operator, op.input("x", shape, dtype), name="y", **attributes)
    return op.model({"y": shape}, {"y": dtype})


def collective(world, *arguments, **keywords):
    op = GraphBuilder("collective")
    op.nodes.append(Collective(arguments[0], world.size, *arguments[1:], **keywords).node(op.input("x", [8]), "y"))
    return op.model({"y": [8]})


@pytest.mark.parametrize(
    "dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int32, np.int64, np.bool_, np.uint8, np.int8]
)
@pytest.mark.parametrize("on_device", [False, True])
def test_every_plain_type_goes_in_and_comes_out(build_engine, dtype, on_device):
    x = (np.arange(15).reshape(3, 5) % 7).astype(dtype)
    op = GraphBuilder("identity", opset=23)
    op("Identity", op.input("x", [3, 5], dtype), name="y")
    op("Neg", op.constant(np.ones(128, np.float32)), name="z")  # a model that is all in a half type would be widened
    y = build_engine(op.model({"y": [3, 5], "z": [128]}, {"y": dtype})).run({"x": x}, on_device=on_device)["y"]
    assert tensors.is_torch(y) == on_device
    assert tensors.dtype_of(y) == dtype
    assert tensors.to_host(y).tobytes() == x.tobytes()


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.int4])
def test_quantized_inputs_are_read_as_tensorrt_packs_them(build_engine, dtype):
    op = GraphBuilder("dequantize", opset=23)
    op("DequantizeLinear", op.input("x", [4, 16], dtype), 0.5, name="y")
    x = (np.arange(64).reshape(4, 16) % 13 - 6).astype(np.float32)
    assert np.array_equal(build_engine(op.model({"y": [4, 16]})).run({"x": x.astype(dtype)})["y"], x / 2)


def test_the_engine_has_a_stream_of_its_own(build_engine):
    assert build_engine(one_node("Relu", [4])).loaded.stream.cuda_stream != 0


def test_an_output_that_is_not_written_shows(build_engine):
    model, x = one_node("Relu", [64]), {"x": seeded.normal("x", (64,))}
    outputs = build_engine(model).prepare(x).outputs(on_device=True)
    assert "never written: 64 of 64" in str(judge(model, x, outputs, "fp32"))


def test_buffers_follow_the_shapes_across_profiles(build_engine):
    profiles = [{"x": ShapeRange((0, 3), (4, 3), (8, 3))}, {"x": ShapeRange((9, 3), (64, 3), (64, 3))}]
    engine = build_engine(one_node("Relu", ["n", 3]), profiles=profiles)
    for rows in (8, 0, 64, 1, 9):
        x = seeded.normal("x", (rows, 3))
        assert np.array_equal(engine.run({"x": x})["y"], np.maximum(x, 0))


def test_outputs_can_be_allocated_while_the_engine_runs(build_engine, monkeypatch):
    """TensorRT-RTX 1.6 builds no graph whose shapes depend on data, so an ordinary output takes that path here."""
    monkeypatch.setattr("trtconform.target.context.depends_on_data", lambda shape: True)
    engine = build_engine(one_node("Neg", ["n"]), profiles=[{"x": ShapeRange((1,), (4,), (900,))}])
    for length in (3, 900, 1):
        assert engine.run({"x": np.arange(length)})["y"].tolist() == list(range(0, -length, -1))


def test_threads_can_share_an_engine(build_engine):
    engine = build_engine(one_node("Neg", [1000]))
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda value: set(engine.run({"x": np.full(1000, value)})["y"].tolist()), range(40))
    assert list(results) == [{-value} for value in range(40)]


def test_running_out_of_memory_gives_free_and_total(build_engine):
    op = GraphBuilder("huge")
    op("Add", op.input("x", ["n", 1]), op.input("z", [1, "m"]), name="y")
    big = 1 << 18
    profile = {"x": ShapeRange((1, 1), (8, 1), (big, 1)), "z": ShapeRange((1, 1), (1, 8), (1, big))}
    engine = build_engine(op.model({"y": ["n", "m"]}), profiles=[profile])
    with pytest.raises(RunError, match=r"out of memory: [\d.]+ GiB free of [\d.]+ GiB"):
        engine.run({"x": np.ones((big, 1)), "z": np.ones((1, big))})


@pytest.mark.precisions("fp32", "tf32")
def test_fp32_is_real_and_tf32_is_not(build_engine, precision):
    op, x, w = GraphBuilder("product"), seeded.normal("x", (256, 1024)), seeded.normal("w", (1024, 256), 1 / 32)
    op("MatMul", op.input("x", x.shape), w, name="y")
    error = np.abs(build_engine(op.model({"y": [256, 256]})).run({"x": x})["y"] - x.astype(float) @ w).max()
    assert (error > 2e-4) == (precision == Precision.TF32)


@pytest.mark.ranks(2)
def test_a_missing_or_destroyed_communicator_is_named(build_engine, world):
    model, x = collective(world, "all_reduce", "sum"), {"x": np.ones(8)}
    engine = build_engine(model)
    communicator, engine.communicator = engine.communicator, None
    with pytest.raises(RunError, match="no NCCL communicator"):
        engine.run(x)
    engine.communicator = communicator
    assert build_engine(model).communicator is communicator
    communicator.destroy()
    with pytest.raises(RunError, match="communicator was destroyed"):
        engine.run(x)
    assert build_engine(model).run(x)["y"].tolist() == [2] * 8


def test_an_output_that_overwrites_its_input_starts_from_that_input_in_every_run(build_engine):
    op = GraphBuilder("cache", opset=24)
    cache, update, places = (
        op.input("cache", [1, 1, 4, 2]),
        op.input("update", [1, 1, 1, 2]),
        op.input("at", [1], np.int64),
    )
    op("TensorScatter", cache, update, places, name="y")
    engine, before = build_engine(op.model({"y": [1, 1, 4, 2]})), seeded.normal("cache", (1, 1, 4, 2))
    for at in (1, 3):
        wanted = before.copy()
        wanted[0, 0, at] = 7
        got = engine.run({"cache": before, "update": np.full((1, 1, 1, 2), 7.0), "at": np.array([at])})["y"]
        np.testing.assert_array_equal(got, wanted)


def test_a_debug_tensor_on_the_device_is_waited_for_and_read_in_its_format():
    """TensorRT-RTX hands its tensors over on the host, so the listener's collector is called here as TensorRT does."""
    from trtconform.target.watching import Collector

    words = "Thirty-two wide channel vectorized row major FP16 format"
    layers = json.dumps({"Layers": [{"Name": "conv", "Outputs": [{"Name": "t", "Format/Datatype": words}]}]})
    gpu, values = cuda.Gpu(), seeded.normal("t", (2, 35, 3, 5)).astype(np.float16)
    source = Buffer.holding(Tensor.of(values), gpu, Format.described_as(words))
    late = Buffer("float16", values.shape, gpu, source.layout)
    gpu.finish_copies()
    stream = cuda.Stream(gpu)
    stream.hold_up(0.2)
    stream.copy(late.address, source.address, source.size)
    collector = Collector(gpu, layers, 1 << 20)
    collector.receive("t", "float16", values.shape, late.address, stream.cuda_stream)
    assert np.array_equal(collector.tensors["t"].numpy(), values)
