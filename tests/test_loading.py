"""What is loaded computes what ONNX Runtime computes from the untouched file."""

import numpy as np
import onnx
import onnx.inliner
import onnx_ir
import onnxruntime
import pytest
import zoo
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import AttributeProto, helper, numpy_helper

import trtconform
from trtconform import Case, GraphBuilder, Precision, Sample, Status, seeded
from trtconform.errors import InputError
from trtconform.graph import walk
from trtconform.graph.builder import declaration
from trtconform.graph.loading import load_graph
from trtconform.model.result import BUILD_ONLY
from trtconform.reference.oracle.evaluate import evaluate
from trtconform.runner.worker import run_here
from trtconform.target.plan_files import as_parsed

OPSET = 20
IMPORTS = [helper.make_opsetid("", OPSET), helper.make_opsetid("local", 1)]
SHAPE = (2, 3, 4, 5)
X = {"x": seeded.normal("x", SHAPE)}


def model_of(nodes, functions=(), outputs=("y",), **more):
    ports = [[declaration(name, SHAPE, np.float32) for name in side] for side in (["x"], outputs)]
    graph = helper.make_graph(nodes, "g", *ports, **more)
    return helper.make_model(graph, opset_imports=IMPORTS, functions=functions, ir_version=10)


def in_runtime(model):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, X), strict=True))


def assert_loaded_as(model, expected):
    before = model.SerializeToString()
    found = evaluate(load_graph(model), X).values
    assert model.SerializeToString() == before and found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-4, atol=1e-5)


def referring(node, **references):
    for name, reference in references.items():
        node.attribute.append(AttributeProto(name=name, ref_attr_name=reference, type=AttributeProto.FLOAT))
    return node


def call(function, source="x", result="y", **attributes):
    return helper.make_node(function, [source], [result], domain="local", **attributes)


def function_of(name, nodes, default=None, imports=IMPORTS):
    required, defaults = (["slope"], []) if default is None else ([], [helper.make_attribute("slope", default)])
    return helper.make_function("local", name, ["x"], ["y"], nodes, imports, required, defaults)


def leaky(source="x", result="y"):
    return referring(helper.make_node("LeakyRelu", [source], [result]), alpha="slope")


def in_a_branch(node):
    """Nodes that compute as `node` does, inside an If."""
    result = node.output[0]
    node.output[0] = f"{result}_inner"
    branch = helper.make_graph([node], "branch", [], [declaration(node.output[0], SHAPE, np.float32)])
    condition = helper.make_node("Constant", [], [f"{result}_if"], value=numpy_helper.from_array(np.array(True)))
    return [condition, helper.make_node("If", condition.output, [result], then_branch=branch, else_branch=branch)]


@pytest.mark.parametrize(
    "operator", ["Elu", "HardSigmoid", "LeakyRelu", "MeanVarianceNormalization", "Selu", "Shrink", "ThresholdedRelu"]
)
def test_an_operators_definition_as_a_local_function_is_that_operator(operator):
    schema = onnx.defs.get_schema(operator, OPSET)
    function = schema.function_body
    function.domain = "local"
    function.opset_import[0].version = OPSET
    del function.attribute[:]
    function.attribute_proto.extend(attribute.default_value for attribute in schema.attributes.values())
    expected = in_runtime(model_of([helper.make_node(operator, ["x"], ["y"])]))
    assert_loaded_as(model_of([call(operator)], [function]), expected)


SLOPES = st.sampled_from([0.125, 0.5, 2.0, -1.0])


@st.composite
def nested_functions(draw):
    """Each function calls the one before twice, with a slope of its own, with its caller's, or with none."""

    def calls(function, choices):
        nodes = []
        for source, result in ("xt", "ty"):
            slope = draw(choices)
            node = call(function, source, result, **({"slope": slope} if isinstance(slope, float) else {}))
            node = referring(node, slope="slope") if slope == "the caller's" else node
            nodes += in_a_branch(node) if draw(st.booleans()) else [node]
        return nodes

    functions = [function_of("F0", in_a_branch(leaky()) if draw(st.booleans()) else [leaky()], draw(SLOPES))]
    for _ in range(draw(st.integers(0, 2))):
        nodes = calls(functions[-1].name, st.none() | st.just("the caller's") | SLOPES)
        functions.append(function_of(f"F{len(functions)}", nodes, draw(st.none() | SLOPES)))
    return model_of(calls(functions[-1].name, st.none() | SLOPES), functions)


@settings(max_examples=60)
@given(nested_functions())
def test_the_attributes_of_nested_functions_are_kept(model):
    assert_loaded_as(model, in_runtime(model))


def test_functions_that_needed_no_defaults_give_the_graph_that_goldens_know():
    functions = [function_of("Inner", [leaky()]), function_of("Outer", [referring(call("Inner"), slope="slope")], 0.5)]
    model = model_of([call("Outer", "x", "t", slope=0.25, name="a"), call("Inner", "t", slope=2.0)], functions)
    assert Case("m", model).digest == Case("m", onnx.inliner.inline_local_functions(model)).digest


def test_a_function_may_import_another_opset_in_which_its_operators_are_the_same():
    model = model_of([call("Old")], [function_of("Old", [leaky()], 0.5, [helper.make_opsetid("", 17)])])
    assert_loaded_as(model, in_runtime(model))
    model.functions[0].opset_import[0].version = 11
    with pytest.raises(InputError, match="function 'Old' has opset 11, in which LeakyRelu is another operator"):
        load_graph(model)


def test_a_function_that_calls_itself_is_refused():
    with pytest.raises(InputError, match="'Loop' that calls itself"):
        load_graph(model_of([call("Loop")], [function_of("Loop", [call("Loop")])]))


@given(st.lists(st.sampled_from(["", "n", "n_2", "t1", "y"]), min_size=4, max_size=4))
def test_names_of_nodes_do_not_matter(names):
    tensors = ["x", "t1", "t2", "t3", "y"]
    operators = ["Tanh", "Exp", "Sin", "Neg"]
    model = model_of([helper.make_node(op, [tensors[at]], [tensors[at + 1]]) for at, op in enumerate(operators)])
    expected = in_runtime(model)
    for node, name in zip(model.graph.node, names, strict=True):
        node.name = name
    assert_loaded_as(model, expected)
    labels = [walk.label(node) for node in load_graph(model).graph]
    assert len(set(labels)) == 4 and set(labels) >= set(names) - {""}
    assert trtconform.judge(model, X, expected, "fp32").passed


def test_a_node_that_is_given_a_name_keeps_its_fingerprint():
    model = model_of([helper.make_node("Tanh", ["x"], ["t"]), helper.make_node("Exp", ["t"], ["y"], name="t")])
    assert Case("m", model).digest == Case("m", onnx_ir.from_proto(model)).digest


def sparse_weight(positions, as_coordinates=False):
    indices = np.array(sorted(positions), np.int64)
    indices = np.stack(np.unravel_index(indices, (4, 5)), 1) if as_coordinates else indices
    values = numpy_helper.from_array(seeded.normal("w", (len(positions),)), "w")
    return helper.make_sparse_tensor(values, numpy_helper.from_array(indices, "indices"), [4, 5])


ADD = helper.make_node("Add", ["x", "w"], ["y"])


@given(st.sets(st.integers(0, 19), min_size=1), st.booleans(), st.sampled_from(["graph", "constant", "branch"]))
def test_sparse_weights_have_their_values(positions, as_coordinates, place):
    weight = sparse_weight(positions, as_coordinates)
    model = model_of([ADD], sparse_initializer=[weight])
    if place == "constant":
        model = model_of([helper.make_node("Constant", [], ["w"], sparse_value=weight), ADD])
    elif place == "branch":
        model = model_of(in_a_branch(helper.make_node("Add", ["x", "w"], ["y"])))
        for branch in model.graph.node[1].attribute:
            branch.g.sparse_initializer.append(weight)
    assert_loaded_as(model, in_runtime(model))


@pytest.mark.parametrize("position", [20, -1])
def test_a_sparse_weight_with_a_wrong_index_is_refused(position):
    with pytest.raises(InputError, match=r"the sparse weight 'w' .* is not valid"):
        load_graph(model_of([ADD], sparse_initializer=[sparse_weight([position])]))


def test_a_model_without_its_weights_is_refused(tmp_path):
    stripped = onnx.TensorProto(name="w", data_type=onnx.TensorProto.FLOAT, dims=[4, 5], raw_data=b"")
    with pytest.raises(InputError, match="weights stripped: 'w' has a shape and no values"):
        load_graph(zoo.saved(model_of([ADD], initializer=[stripped]), tmp_path))


KINDS = ["unranked", "sparse", "input-as-output", "names"]


def changed_models():
    """By the words of its note, if it has one."""
    op = GraphBuilder("unranked")
    op("MatMul", op.input("x", None), zoo.weight("w", 5, 3), name="y")
    yield "would take it for a scalar", op.model({"y": None})
    yield "were made dense", model_of([ADD], sparse_initializer=[sparse_weight([3, 7])])
    op = GraphBuilder("through")
    op("Tanh", op.input("x", ["batch", *SHAPE[1:]]), name="y")
    yield "", op.model({name: ["batch", *SHAPE[1:]] for name in "xy"})
    yield "", model_of([helper.make_node("Tanh", *ends, name="n") for ends in ("xt", "ty")])


@pytest.mark.parametrize("backend", ["cpu", pytest.param("tensorrt", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("words", "model"), list(changed_models()), ids=KINDS)
def test_valid_models_pass_and_a_change_for_the_parser_is_said(words, model, backend):
    result = run_here(Case("m", model, [Sample("one", X)]), Precision.FP16, backend)
    assert result.passed and words in " ".join(result.notes)


@pytest.mark.builder
@pytest.mark.parametrize("model", [model for _, model in changed_models()], ids=KINDS)
def test_tensorrt_builds_them(model):
    assert run_here(Case("m", model, [Sample("one", X)]), Precision.FP16, BUILD_ONLY).status == Status.BUILT


def test_an_input_that_is_an_output_goes_by_the_parsers_name():
    assert as_parsed({"x": 1, "y": 2, "z": 3}, ["__x", "y", "__y", "z"]) == {"__x": 1, "y": 2, "z": 3}


def test_samples_must_agree_on_the_axes_of_an_input():
    (_, model), *_ = changed_models()
    samples = [Sample("one", X), Sample("two", {"x": X["x"][0]})]
    with pytest.raises(InputError, match="give input 'x' different numbers of axes"):
        run_here(Case("m", model, samples), Precision.FP32, "cpu")
