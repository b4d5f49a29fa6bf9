import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from trtconform import GraphBuilder, Precision, retype, seeded
from trtconform.backends.cpu.backend import open_engine
from trtconform.errors import InputError
from trtconform.graph.fingerprint import fingerprint
from trtconform.graph.loading import load_graph
from trtconform.graph.types import element_types, onnx_type

halves = pytest.mark.parametrize("precision", [Precision.FP16, Precision.BF16])


def run(model, precision, keep_fp32=(), **inputs):
    typed = retype(model, precision, keep_fp32=keep_fp32).model
    onnx.checker.check_model(typed, full_check=True)
    return open_engine(typed, precision).run(inputs)


def branch(name, *nodes, weights=()):
    return helper.make_graph(nodes, name, [], [helper.make_tensor_value_info("r", TensorProto.FLOAT, [3])], weights)


@halves
def test_weights_ports_casts_and_subgraphs_are_retyped(precision):
    op = GraphBuilder("everything", opset=22)
    x, flag = op.input("x", [3]), op.input("flag", [], bool)
    counted = op("Cast", op.input("n", [3], np.int32), to=TensorProto.FLOAT)
    total = op("Sum", x, counted, op("ConstantOfShape", [3]), op("Constant", value_float=0.5))
    two = numpy_helper.from_array(np.float32(2), "two")
    doubled = branch("then", helper.make_node("Mul", [total, "two"], ["r"]), weights=[two])
    op("If", flag, then_branch=doubled, else_branch=branch("else", helper.make_node("Neg", [total], ["r"])), name="y")
    model = op.model({"y": [3]})
    before = fingerprint(load_graph(model))

    typed = retype(model, precision).model
    assert TensorProto.FLOAT not in element_types(load_graph(typed)).values()
    assert fingerprint(load_graph(model)) == before
    for taken, expected in ((True, [5, 9, 13]), (False, [-2.5, -4.5, -6.5])):
        y = run(model, precision, x=[1, 2, 3], n=[1, 2, 3], flag=taken)["y"]
        assert (y.dtype, y.tolist()) == (precision.dtype, expected)


def squares():
    op = GraphBuilder("squares")
    x = op.input("x", [2])
    op("Sqrt", op("Add", op("Mul", x, x, name="norm/square"), 1e-10, name="norm/add"), name="norm/root")
    return op.model({"norm/root": [2]})


def test_a_marked_region_computes_in_fp32_from_unrounded_constants():
    assert run(squares(), Precision.FP16, x=[1000, 0])["norm/root"].tolist() == [np.inf, 0]
    kept = run(squares(), Precision.FP16, ["norm/*"], x=[1000, 0])["norm/root"]
    assert (kept.dtype, kept.tolist()) == (np.float16, [1000, np.float16(1e-5)])
    assert retype(squares(), "fp16", keep_fp32=["norm/*"]).notes() == []


def test_a_mark_that_names_no_node_is_refused():
    with pytest.raises(InputError, match=r"no node is named 'Norm/\*'.*'norm/square'"):
        retype(squares(), "fp32", keep_fp32=["Norm/*"])


@halves
def test_constants_out_of_range_are_clamped_and_named(precision):
    op = GraphBuilder("constants")
    values = [np.finfo(np.float32).min, np.inf, np.nan, 1e-44, 0.0, -0.0, 1.0]
    op("Add", op.input("x", [7]), op.constant(values, "mask"), name="y")
    typed = retype(op.model({"y": [7]}), precision)
    assert (typed.clamped, typed.flushed) == ({"mask": 1}, {"mask": 1})
    assert typed.notes()[0] == "constant 'mask': 1 value clamped to the type's range"
    stored = numpy_helper.to_array(typed.model.graph.initializer[0]).astype(float)
    np.testing.assert_array_equal(stored, [float(ml_dtypes.finfo(precision.dtype).min), np.inf, np.nan, 0, 0, 0, 1])


def test_what_onnx_wants_in_fp32_stays_so():
    op = GraphBuilder("resize")
    op("Resize", op.input("x", [1, 1, 1, 2]), "", [1.0, 1.0, 1.0, 2.0], name="y")
    assert run(op.model({"y": [1, 1, 1, 4]}), Precision.FP16, x=[[[[1, 2]]]])["y"].tolist() == [[[[1, 1, 2, 2]]]]


def test_arithmetic_on_shapes_is_not_rounded():
    op = GraphBuilder("lengths")
    length = op("Cast", op("Shape", op.input("x", ["n"])), to=TensorProto.FLOAT)
    op("Cast", op("Mul", length, 3.0), to=TensorProto.INT64, name="y")
    assert run(op.model({"y": [1]}, {"y": np.int64}), Precision.BF16, x=np.zeros(257))["y"].tolist() == [771]


@given(st.data(), st.sampled_from([Precision.FP16, Precision.BF16]))
def test_any_graph_with_any_marks_rounds_exactly_where_it_should(data, precision):
    def rounded(values):
        return values.astype(precision.dtype).astype(np.float32)

    op, x, weight = GraphBuilder("random"), seeded.normal("x", (5,)), seeded.normal("w", (5,))
    values, marks = {op.input("x", [5]): rounded(x), op.constant(weight, "w"): weight}, []
    for _ in range(data.draw(st.integers(1, 6))):
        kind, kept = data.draw(st.sampled_from(["Add", "Sub", "Mul"])), data.draw(st.booleans())
        names = [data.draw(st.sampled_from(sorted(values))) for _ in range(2)]
        step = (lambda each: each) if kept else rounded
        function = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}[kind]
        values[op(kind, *names)] = step(function(*(step(values[name]) for name in names)))
        marks += [op.nodes[-1].name] * kept
    returned = data.draw(st.sets(st.sampled_from([node.name for node in op.nodes]), min_size=1))
    outputs = run(op.model({name: [5] for name in sorted(returned)}), precision, marks, x=x)
    for name, output in outputs.items():
        assert output.dtype == precision.dtype
        np.testing.assert_array_equal(output.astype(np.float32), rounded(values[name]))


@halves
def test_types_pass_through_operators_that_onnx_does_not_know(precision):
    op = GraphBuilder("foreign")
    op("Add", op("SomePlugin", op.input("x", [3])), [1.0, 2.0, 3.0], name="y")
    typed = retype(op.model({"y": [3]}), precision).model
    assert [node.op_type for node in typed.graph.node] == ["SomePlugin", "Add"]
    assert typed.graph.initializer[0].data_type == onnx_type(precision.dtype)


@pytest.mark.parametrize("opset", [9, 11, onnx.defs.onnx_opset_version()])
def test_the_cpu_backend_takes_old_and_new_opsets(opset):
    op = GraphBuilder("opset", opset=opset)
    op("Mul", op.input("x", [1]), [3.0], name="y")
    typed = retype(op.model({"y": [1]}), "bf16").model
    assert open_engine(typed, Precision.BF16).run({"x": [257.0]})["y"].tolist() == [768]


def test_tf32_on_the_cpu_rounds_the_operands_of_products():
    op = GraphBuilder("tf32")
    op("MatMul", op.input("x", [1, 1]), [[1.0]], name="y")
    assert run(op.model({"y": [1, 1]}), Precision.TF32, x=[[1 + 2**-10 + 2**-13]])["y"].item() == 1 + 2**-10


def test_the_fingerprint_follows_the_computation_and_not_the_encoding():
    model, same, other = squares(), squares(), squares()
    same.producer_name, same.doc_string = "another exporter", "a comment"
    same.graph.initializer[0].CopyFrom(helper.make_tensor("constant0", TensorProto.FLOAT, [], [1e-10]))
    other.graph.initializer[0].CopyFrom(helper.make_tensor("constant0", TensorProto.FLOAT, [], [2e-10]))
    assert fingerprint(load_graph(model)) == fingerprint(load_graph(same)) != fingerprint(load_graph(other))
