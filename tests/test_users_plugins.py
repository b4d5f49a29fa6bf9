"""Plugins as users have them: V2, named by a node's domain, written for ``tensorrt``, or part of TensorRT."""

import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

from trtconform import Case, GraphBuilder, Plugin, Precision, Sample, Status, load_plugin, seeded
from trtconform.backends import choice, machine
from trtconform.model.result import BUILD_ONLY
from trtconform.plugins.standard import efficient_nms
from trtconform.runner.worker import run_here

PLUGIN_FILE = """
import numpy as np
import tensorrt as trt
from trtconform import Plugin


class Doubled(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):
    def __init__(self):
        for base in Doubled.__bases__:
            base.__init__(self)
        self.plugin_name, self.plugin_version, self.plugin_namespace = "Doubled", "1", "com.acme"
        self.num_outputs = 1

    def get_capability_interface(self, kind): return self
    def clone(self): return Doubled()
    def get_output_data_types(self, types): return types
    def get_output_shapes(self, inputs, shapes, builder): return [trt.DimsExprs(inputs[0])]
    def supports_format_combination(self, at, tensors, inputs): return True
    def configure_plugin(self, inputs, outputs): pass
    def on_shape_change(self, inputs, outputs): pass
    def get_fields_to_serialize(self): return trt.PluginFieldCollection([])


class Creator(trt.IPluginCreatorV3One):
    def __init__(self):
        super().__init__()
        self.name, self.plugin_version, self.plugin_namespace = "Doubled", "1", "com.acme"
        self.field_names = trt.PluginFieldCollection([])

    def create_plugin(self, name, fields, phase): return Doubled()


DOUBLED = Plugin("Doubled", namespace="com.acme", creator=Creator, reference=lambda x: 2 * x)
"""


@pytest.mark.builder
def test_a_file_that_imports_tensorrt_loads_and_a_domain_serves_as_its_namespace(tmp_path):
    module = machine.tensorrt_module()
    (tmp_path / "doubled_plugin.py").write_text(PLUGIN_FILE)
    load_plugin(tmp_path / "doubled_plugin.py")
    assert machine.tensorrt_module() == module
    op = GraphBuilder("doubled")
    op.nodes.append(helper.make_node("Doubled", [op.input("x", [4])], ["y"], "doubled", domain="com.acme"))
    model = op.model({"y": [4]})
    model.opset_import.append(helper.make_opsetid("com.acme", 1))
    case = Case("doubled", model, [Sample("one", {"x": seeded.normal("x", (4,))})])
    assert run_here(case, Precision.FP32, "cpu").passed
    assert list(run_here(case, Precision.FP32, BUILD_ONLY).builds[0].plugins) == ["Doubled"]


@pytest.mark.builder
def test_a_v2_plugin_runs_between_engines_where_tensorrt_takes_none():
    from trtconform.target import compat

    plugin = Plugin(
        "CorrectV2",
        creator="rule_breakers:NamedCreatorOfCorrectV2",
        reference=lambda x, factor: x * factor + np.arange(3, dtype=x.dtype)[:, None, None],
    )
    op = GraphBuilder("old")
    op.nodes.append(plugin.node([op("Relu", op.input("x", ["n", 3, 2, 2]))], ["y"], factor=2.5))
    samples = [Sample(f"n{n}", {"x": seeded.normal("x", (n, 3, 2, 2))}) for n in (1, 5)]
    case = Case("old", op.model({"y": ["n", 3, 2, 2]}), samples, plugins=[plugin])
    on_gpu = choice.resolve("auto") == "tensorrt"
    result = run_here(case, Precision.FP16, "tensorrt" if on_gpu else BUILD_ONLY)
    assert result.status == (Status.PASSED if on_gpu else Status.BUILT), str(result)
    assert (result.builds[0].plugins == {"CorrectV2": "between engines"}) != compat.TAKES_V2_PLUGINS


def detections(seed, batch=2, count=40, classes=3):
    random = np.random.default_rng(seed)
    boxes = np.concatenate([random.uniform(0, 4, (batch, count, 2)), random.uniform(1, 4, (batch, count, 2))], -1)
    return boxes.astype(np.float32), random.uniform(size=(batch, count, classes)).astype(np.float32)


@given(st.integers(0, 1000), st.integers(0, 1), st.sampled_from([3, 200]))
def test_efficient_nms_keeps_what_onnx_runtime_keeps(seed, coding, most):
    boxes, scores = detections(seed)
    op = GraphBuilder("nms")
    limits = ([1000], [0.4], [0.3])
    op("NonMaxSuppression", boxes, scores.transpose(0, 2, 1).copy(), *limits, center_point_box=coding, name="kept")
    session = onnxruntime.InferenceSession(op.model({"kept": None}, {"kept": np.int64}).SerializeToString())
    (kept,) = session.run(None, {})
    counts, _, found_scores, found_classes = efficient_nms(
        boxes, scores, score_threshold=0.3, iou_threshold=0.4, max_output_boxes=most, box_coding=coding
    )
    for image, (count,) in enumerate(counts):
        wanted = sorted(((scores[at, box, label], label) for at, label, box in kept if at == image), reverse=True)
        assert list(zip(found_scores[image], found_classes[image], strict=True))[:count] == wanted[:most]
        assert not found_scores[image, count:].any()


def test_efficient_nms_decodes_anchors_and_takes_its_other_fields():
    offsets = np.array([[[0.5, 0, np.log(2), 0], [0, 0, 0, 0], [0, 0, 0, 0]]])
    anchors = np.array([[[0.0, 0, 2, 2], [1, 0, 4, 2], [9, 9, 2, 2]]])
    logits = np.array([[[9, 2, -9], [9, -9, 1], [9, -9, 0.5]]])
    fields = {"score_threshold": 0.5, "iou_threshold": 0.5, "max_output_boxes": 3, "background_class": 0}
    fields |= {"score_activation": 1, "box_coding": 1}
    assert efficient_nms(offsets, logits, anchors, **fields)[3].tolist() == [[1, 2, 2]]
    counts, boxes, scores, _ = efficient_nms(offsets, logits, anchors, **fields, class_agnostic=1)
    assert counts.tolist() == [[2]]
    np.testing.assert_allclose(boxes, [[[-1, -1, 3, 1], [8, 8, 10, 10], [0, 0, 0, 0]]])
    np.testing.assert_allclose(scores, [[0.8808, 0.6225, 0]], atol=1e-4)


def test_a_model_with_efficient_nms_needs_no_plugin_file():
    boxes, scores = detections(1)
    op = GraphBuilder("detector")
    shapes = {"count": [2, 1], "found": [2, 10, 4], "confidence": [2, 10], "labels": [2, 10]}
    fields = {"score_threshold": 0.3, "iou_threshold": 0.4, "max_output_boxes": 10, "background_class": -1}
    inputs = [op.input("boxes", boxes.shape), op.input("scores", scores.shape)]
    op.nodes.append(helper.make_node("EfficientNMS_TRT", inputs, list(shapes), domain="TRT", box_coding=1, **fields))
    model = op.model(shapes, {"count": np.int32, "labels": np.int32})
    model.opset_import.append(helper.make_opsetid("TRT", 1))
    case = Case("detector", model, [Sample("one", {"boxes": boxes, "scores": scores})])
    assert run_here(case, Precision.FP32, "cpu").passed
    if machine.tensorrt_module() == "tensorrt_rtx":
        assert run_here(case, Precision.FP32, BUILD_ONLY).status == Status.UNSUPPORTED
