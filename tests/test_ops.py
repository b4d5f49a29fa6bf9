"""What the registry says of each operator is true of the oracle."""

import dataclasses
import functools
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from trtconform import ops
from trtconform.graph import walk
from trtconform.graph.loading import load_graph
from trtconform.graph.shapes import Shapes
from trtconform.ops.axes import CONTRACTED, HEADS, labels_of
from trtconform.ops.registry import RUNTIME_DOMAIN, register
from trtconform.reference.oracle.kernels import Kernel
from trtconform.tools.operators.node_tests import node_tests

OF_ONNX_RUNTIME = {
    "EmbedLayerNormalization",
    "Attention",
    "DequantizeLinear",
    "Gelu",
    "MatMulNBits",
    "QLinearConv",
    "QuantizeLinear",
}
AFTER_ONNX_1_19 = {"CausalConvWithState", "LinearAttention", "LogCumSumExp"}
EXAMPLES = 6


def having(*traits):
    """ONNX's operators that have one of these traits."""
    found = [key for key, info in ops.REGISTRY.items() if any(getattr(info, trait) for trait in traits)]
    return [name for domain, name in found if not domain]


@dataclasses.dataclass
class Example:
    """One of ONNX's node tests, with seeded floats in place of its data."""

    model: ir.Model
    inputs: list

    def __post_init__(self):
        (self.node,) = self.model.graph
        self.info = ops.of(self.node)
        self.kernel = Kernel(self.node, self.model.opset_imports)
        self.floats = [index for index, x in enumerate(self.inputs) if x is not None and x.dtype == np.float64]

    def __call__(self, changed=None):
        inputs = [(changed or {}).get(index, x) for index, x in enumerate(self.inputs)]
        with np.errstate(all="ignore"):
            return self.kernel.run([x if x is None else np.array(x) for x in inputs])[0]


@functools.cache
def examples(name):
    random = np.random.default_rng(0)
    found = []
    for test in node_tests():
        if test.operator != name or not test.data_bytes:
            continue
        given, results = test.data()
        if any(x.dtype.kind not in "fiub" or x.dtype == np.float16 for x in (*given.values(), *results.values())):
            continue
        model = load_graph(test.model())
        node = model.graph[0]
        inputs = [given.get(walk.name_of(value)) for value in node.inputs]
        for index, x in enumerate(inputs):
            if x is not None and x.dtype.kind == "f":
                is_data = x.size > 1 and index not in ops.of(node).indices
                inputs[index] = 2 * random.standard_normal(x.shape) if is_data else x.astype(np.float64)
        if len(model.graph) == 1 and inputs[0].size and not ops.of(node).is_random(node):
            found.append(Example(model, inputs))
    found.sort(key=lambda example: (not example.floats, -example.inputs[0].ndim))
    if name == "Tile":  # ONNX's examples repeat every axis
        found.append(Example(found[0].model, [found[0].inputs[0], np.array([1, 2, 1, 3])]))
    assert found, f"ONNX has no example of {name}"
    return found[:EXAMPLES]


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), 1e-5, 1e-9)


def test_every_name_is_an_operator():
    assert {name for domain, name in ops.REGISTRY if domain == RUNTIME_DOMAIN} == OF_ONNX_RUNTIME
    unknown = {name for domain, name in ops.REGISTRY if domain != RUNTIME_DOMAIN and not onnx.defs.has(name, domain)}
    assert unknown <= AFTER_ONNX_1_19


def test_every_kernel_in_torch_is_of_a_registered_operator():
    from trtconform.ops.in_torch.kernels import OPERATORS

    assert OPERATORS.keys() <= {name for _, name in ops.REGISTRY}


def test_the_registry_imports_no_torch():
    code = "import sys, trtconform.ops, trtconform.reference.kernels.judging; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_operator_is_registered_once_and_with_known_facts():
    with pytest.raises(ValueError, match="Add is registered twice"):
        register("Add")
    with pytest.raises(TypeError, match="pointwize"):
        register("Det", pointwize=True)


def test_a_plugin_has_none_of_the_traits_of_its_namesake():
    assert ops.of(ir.node("Relu", [ir.Value()], domain="plugins")) == ops.OpInfo()


@pytest.mark.parametrize(
    ("trait", "implied"),
    [
        ("reshapes", "rearranges"),
        ("rearranges", "copies"),
        ("copies", "moves"),
        ("measures", "ignores_values"),
        ("takes_any_array", "shortcut"),
        ("linear_layer", "product"),
        ("product", "tensor_cores"),
        ("tensor_cores", "terms"),
        ("to_whole", "jumps"),
        ("lists", "selects"),
        ("makes_sequence", "containers"),
        ("activation", "pointwise"),
    ],
)
def test_a_trait_brings_the_wider_one(trait, implied):
    assert set(having(trait)) <= set(having(implied))


def test_the_traits_that_decide_made_up_inputs_stay_as_goldens_have_them():
    moving = "Identity Reshape Squeeze Unsqueeze Flatten Transpose Slice Expand Tile Split Gather Concat"
    assert set(having("copies")) == set(moving.split())
    assert set(having("indexes_axis")) == {"Gather", "GatherElements", "ScatterElements"}
    assert set(having("needs_positive")) == {"Log", "Sqrt", "Pow", "Reciprocal"}
    assert set(having("needs_fraction")) == {"Asin", "Acos", "Atanh"}


def test_the_operators_with_containers_are_those_of_onnx():
    def needs_one(schema):
        allowed = {constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints}
        ports = [allowed.get(port.type_str, [port.type_str]) for port in (*schema.inputs, *schema.outputs)]
        return any(not any(name.startswith("tensor") for name in names) for names in ports)

    found = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain and needs_one(schema)}
    assert found == set(having("containers")) - {"OptionalGetElement", "OptionalHasElement"}  # they take tensors too


@pytest.mark.parametrize("name", having("pointwise"))
def test_pointwise_operators_treat_each_element_alone(name):
    for example in examples(name):
        result = example()
        order = np.random.default_rng(0).permutation(result.size)
        tensors = {index: x for index, x in enumerate(example.inputs) if x is not None and x.ndim}
        shuffled = {index: np.broadcast_to(x, result.shape).ravel()[order] for index, x in tensors.items()}
        assert_close(example(shuffled).ravel(), result.ravel()[order])


@pytest.mark.parametrize("name", sorted(set(having("moves")) - set(having("containers"))))
def test_operators_that_move_values_make_no_others(name):
    for example in examples(name):
        if walk.attributes(example.node).get("reduction", "none") != "none" or not example().size:
            continue
        result = example().ravel()
        first = example.inputs[0].ravel()
        data = [x.ravel() for index, x in enumerate(example.inputs) if index in example.info.moves and x is not None]
        assert np.isin(result, np.concatenate(data if example.info.copies else [*data, [0]])).all()
        assert np.isin(result, first).any()
        if example.info.rearranges:
            np.testing.assert_array_equal(np.sort(result), np.sort(first))
        if example.info.reshapes:
            np.testing.assert_array_equal(result, first)


@pytest.mark.parametrize("name", having("monotone"))
def test_monotone_operators_keep_bounds_in_order_and_round_nothing(name):
    for example in (example for example in examples(name) if 0 in example.floats):
        x = example.inputs[0]
        raised = x + np.random.default_rng(0).random(x.shape)
        assert (example({0: raised}) >= example()).all()
        assert np.isin(example(), np.concatenate([[0], *(example.inputs[at].ravel() for at in example.floats)])).all()


@pytest.mark.parametrize("name", having("proportional"))
def test_proportional_operators_pass_a_gain_on(name):
    for example in examples(name):
        result = example()
        for index in example.floats:
            scaled = example({index: 2 * example.inputs[index]})
            assert np.allclose(scaled, 2 * result) or np.allclose(scaled, result / 2)


@pytest.mark.parametrize("name", ["Shape", "Size", "EyeLike"])
def test_operators_that_ignore_values_do(name):
    assert name in having("ignores_values")
    for example in examples(name):
        assert_close(example({0: example.inputs[0] + 1}), example())


@pytest.mark.parametrize("name", having("product"))
def test_the_terms_of_a_product_are_the_most_that_it_sums(name):
    for example in (example for example in examples(name) if len(example.floats) > 1):
        ones = {index: np.full(example.inputs[index].shape, float(index < 2)) for index in example.floats}
        counts = example(ones) / walk.attributes(example.node).get("alpha", 1)
        terms = example.kernel.operands(example.inputs, counts).terms()
        assert terms >= counts.max() if name.startswith("Conv") else terms == pytest.approx(counts.max())


@pytest.mark.parametrize("name", sorted(set(having("axes")) - set(having("pointwise")) - {"Expand"}))
def test_half_of_a_labelled_axis_gives_half_of_the_result(name):
    compared = 0
    for example in examples(name):
        node = example.node
        sample = {value.name: x for value, x in zip(node.inputs, example.inputs, strict=True) if x is not None}
        labels = labels_of(node, Shapes(example.model, sample))
        result = example()
        for axis, label in enumerate(labels.outputs[0] if labels.outputs else ()):
            length = result.shape[axis]
            if label in (None, HEADS, CONTRACTED) or length < 2:
                continue
            halves = {}
            for index, (x, axes) in enumerate(zip(example.inputs, labels.inputs, strict=False)):
                if x is not None and label in axes and (size := x.shape[axes.index(label)]) > 1:
                    halves[index] = x.take(range(size * (length // 2) // length), axes.index(label))
            if all(half.size for half in halves.values()):
                assert_close(example(halves), result.take(range(length // 2), axis))
                compared += 1
    assert compared


@pytest.mark.parametrize("name", having("rows"))
def test_the_rule_for_rows_gives_the_shape_of_the_result(name):
    for example in examples(name):
        assert example.info.rows(example.kernel.operands(example.inputs)) in (None, example().shape)
