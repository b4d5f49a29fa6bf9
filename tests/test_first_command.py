"""The sizes and values that are chosen for a model of which the user says nothing."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import zoo

from trtconform import GraphBuilder, Precision
from trtconform.cli.main import main
from trtconform.errors import InputError
from trtconform.prepare.conversion import converted
from trtconform.sources import spec as case_file
from trtconform.sources.metadata import Metadata
from trtconform.sources.spec import CaseSpec, Recipe
from trtconform.sources.validation import validate_model

BATCH = (1, 2, 4)
SIDE = (64, 128, 224)
PICTURES = ["batch", 3, "height", "width"]


@pytest.fixture
def chosen(tmp_path):
    def chosen(op, metadata=None, **keys):
        model = op.model({"y": None})
        onnx.helper.set_model_props(model, metadata or {})
        keys = {"goldens": False} | keys
        return validate_model(CaseSpec(folder=tmp_path, model=zoo.saved(model, tmp_path).name, **keys))

    return chosen


def inputs_of(model):
    return {step.sample.name: step.sample.inputs for step in model.steps}


def notes_of(model):
    return " ".join(model.case().notes)


def pyramid(stride, shape=PICTURES):
    """It adds a picture to its own pooled and enlarged copy, as a feature pyramid does."""
    op = GraphBuilder("pyramid")
    x = op("Conv", op.input("x", shape), zoo.weight("w", 2, 3, 1, 1))
    pooled = op("MaxPool", x, kernel_shape=[stride] * 2, strides=[stride] * 2)
    op("Add", x, op("Resize", pooled, "", [1.0, 1.0, stride, stride]), name="y")
    return op


def test_pictures_have_the_size_of_the_metadata(chosen):
    model = chosen(pyramid(32), {"imgsz": "[192, 320]", "stride": "32"})
    assert model.ranges == [{"batch": BATCH, "height": (96, 192, 256), "width": (160, 320, 384)}]
    assert not model.spec.skip


@pytest.mark.parametrize(
    ("properties", "picture"),
    [({"Image_Size": "224"}, (224, 224)), ({"input_shape": "1,48,320,3"}, (48, 320)), ({"imgsz": "-1, auto"}, None)],
)
def test_metadata_is_read_as_exporters_write_it(properties, picture):
    assert Metadata.of(properties).picture == picture


def test_sides_are_multiples_of_what_the_graph_needs(chosen):
    model = chosen(pyramid(64))
    assert model.ranges == [{"batch": BATCH, "height": (64, 128, 256), "width": (64, 128, 256)}]
    assert "usual sizes of 'height', 'width'" in notes_of(model)


def test_an_odd_size_moves_to_the_least_round_one_that_runs(chosen):
    assert inputs_of(chosen(pyramid(8)))["odd"]["x"].shape == (3, 3, 184, 184)
    op = GraphBuilder("pairs")
    op("Reshape", op.input("x", ["batch", "length"]), [0, -1, 2], name="y")
    assert inputs_of(chosen(op))["odd"]["x"].shape == (3, 42)
    model = chosen(op, profiles=({"batch": [1], "length": [2, 4, 6]},))
    assert "odd" not in inputs_of(model) and "the sample 'odd' is left out" in notes_of(model)


@pytest.mark.parametrize(
    ("shape", "wide", "tall"),
    [
        (PICTURES, (1, 3, 64, 224), (1, 3, 224, 128)),
        ([None, None, None, 3], (1, 64, 224, 3), (1, 224, 128, 3)),
        (["batch_size", "num_channels", "height", "width"], (1, 3, 64, 224), (1, 3, 224, 128)),
    ],
)
def test_some_pictures_are_not_square(chosen, shape, wide, tall):
    op = GraphBuilder("any")
    op("Relu", op.input("x", shape), name="y")
    inputs = inputs_of(chosen(op))
    assert (inputs["wide"]["x"].shape, inputs["tall"]["x"].shape) == (wide, tall)


def test_a_model_that_takes_only_squares_gets_them(chosen):
    op = GraphBuilder("squares")
    x = op.input("x", PICTURES)
    op("MatMul", x, x, name="y")
    model = chosen(op)
    assert model.ranges == [{"batch": BATCH, "height": SIDE, "width": SIDE}] and model.spec.skip == ("wide", "tall")


@pytest.mark.parametrize(("axis", "span"), [("samples", (4000, 16_000, 32_000)), ("n", (512, 1024, 2048))])
def test_a_least_length_is_kept(chosen, axis, span):
    op = GraphBuilder("frames")
    op("Conv", op.input("x", ["batch", 1, axis]), zoo.weight("w", 2, 1, 512), strides=[160], name="y")
    assert chosen(op).ranges == [{"batch": BATCH, axis: span}]


def test_an_axis_is_tied_to_a_fixed_one(chosen):
    op = GraphBuilder("state")
    x = op("Transpose", op.input("x", ["batch", "frames", "features"]), perm=[1, 0, 2])
    weights = (zoo.weight("w", 1, 4, 37), zoo.weight("r", 1, 4, 4))
    op("RNN", x, *weights, "", "", op.input("h", [1, 1, 4]), hidden_size=4, name="y")
    assert chosen(op).ranges == [{"batch": (1, 1, 1), "frames": (1, 16, 64), "features": (37, 37, 37)}]


def test_axes_without_names_are_tied_to_each_other(chosen):
    op = GraphBuilder("tied")
    op("Concat", op.input("x", [None, 5, 8]), op("Transpose", op.input("s", [2, None, 8]), perm=[1, 0, 2]), axis=1)
    op("Relu", op.nodes[-1].name, name="y")
    assert chosen(op).ranges == [{"x:0": BATCH, "s:1": BATCH}]


def test_a_height_is_one_that_the_pool_and_the_concat_take(chosen):
    """ONNX Runtime also pools an input that is lower than the window. TensorRT does not."""
    op = GraphBuilder("text")
    x = op.input("x", PICTURES)
    line = op(
        "AveragePool", op("MaxPool", x, kernel_shape=[32, 1], strides=[32, 1]), kernel_shape=[3, 1], strides=[3, 1]
    )
    op("Concat", line, op("ReduceMean", x, [2]), axis=1, name="y")
    assert chosen(op).ranges == [{"batch": BATCH, "height": (96, 128, 160), "width": SIDE}]


def test_the_users_ranges_are_not_searched(chosen):
    assert chosen(pyramid(64), profiles=({"height": [64]},)).ranges[0]["height"] == (64, 64, 64)
    with pytest.raises(InputError, match="the model cannot run"):
        chosen(pyramid(64), profiles=({"height": [100]},))


def test_a_search_that_finds_nothing_does_not_blame_the_model(chosen):
    op = GraphBuilder("never")
    x = op.input("x", ["batch", "n"])
    op("MatMul", x, op("Transpose", op("Concat", x, x, axis=1)), name="y")
    with pytest.raises(InputError, match=r"no sizes were found for 'batch', 'n'.*\(MatMul\).*--shape"):
        chosen(op)


def test_the_axes_of_an_input_without_a_shape_are_found_or_given(chosen):
    model = chosen(pyramid(2, None))
    assert model.ranges == [{"x:0": BATCH, "x:1": (3, 3, 3), "x:2": SIDE, "x:3": SIDE}]
    assert validate_model(model.spec).ranges == model.ranges
    assert inputs_of(chosen(pyramid(2, None), profiles=({"x": [[1, 3, 6, 8]]},)))["largest"]["x"].shape == (1, 3, 6, 8)


def masked():
    op = GraphBuilder("masked")
    x = op.input("x", ["batch", "time"])
    positions = op("Range", 0, op("Gather", op("Shape", x), 1), 1)
    kept = op("Less", positions, op("Unsqueeze", op.input("x_lens", ["batch"], np.int64), [1]))
    op("Where", kept, x, 0.0, name="y")
    return op


def test_lengths_follow_their_axis(chosen):
    model = chosen(masked())
    assert model.spec.inputs == {"x_lens": Recipe(length_of="x:1")}
    for inputs in inputs_of(model).values():
        longest = inputs["x"].shape[1]
        assert inputs["x_lens"][0] == longest and all(longest / 2 < each <= longest for each in inputs["x_lens"])
    assert len(set(inputs_of(model)["largest"]["x_lens"])) > 1
    with pytest.raises(InputError, match=r"no axis 'tim'. Did you mean 'time'"):
        chosen(masked(), inputs={"x_lens": Recipe(length_of="tim")})


@pytest.mark.parametrize(
    ("name", "compared", "metadata", "value", "words"),
    [
        ("sr", [8000, 16_000], {}, 16_000, "compares it with 8000, 16000"),
        ("sr", [44_100], {}, 44_100, "compares it with 44100"),
        ("sample_rate", [], {"sample_rate": "22050"}, 22_050, ""),
        ("sample_rate", [], {}, 16_000, "taken to be a sample rate of 16000"),
        ("mode", [40, 20], {}, 20, "compares it with 20, 40"),
    ],
)
def test_a_number_that_chooses_a_branch_is_one_that_the_graph_knows(chosen, name, compared, metadata, value, words):
    op = GraphBuilder("chooses")
    number = op.input(name, [], np.int64)
    y = op.input("x", [4])
    for each in compared:
        y = op("Where", op("Equal", number, each), op("Neg", y), y)
    op("Relu", y, name="y")
    model = chosen(op, metadata)
    assert model.steps[0].sample.inputs[name] == value and words in notes_of(model)


def test_init_writes_what_was_chosen_and_the_case_file_gives_the_same_samples(tmp_path, chosen):
    for op in (masked(), pyramid(8)):
        first = chosen(op)
        assert main(["init", str(first.spec.path(first.spec.model)), "--precision", "fp32", "--force"]) == 0
        again = validate_model(case_file.read(tmp_path / "model.trtconform.toml"))
        assert again.spec.goldens and not again.spec.skip
        assert [step.sample.digest for step in again.steps] == [step.sample.digest for step in first.steps]


def test_new_samples_leave_the_scales_of_a_quantized_model_alone(chosen):
    profiles = ({"batch": [1], "height": [8, 8, 10], "width": [8, 8, 200]},)
    models = [chosen(pyramid(2), profiles=profiles, skip=skip) for skip in ((), ("odd", "wide", "tall"))]
    assert len(models[0].steps) == len(models[1].steps) + 3
    assert len({converted(model.case(), Precision.INT8).digest for model in models}) == 1


def test_released_goldens_and_a_released_baseline_hold_for_a_case_file_without_sizes(tmp_path, monkeypatch):
    """Its model takes pictures of even sides, and lengths."""
    shutil.copytree(Path(__file__).with_name("released") / "case-2", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "strip.trtconform.toml"
    path.write_text(path.read_text().replace('skip = ["odd"]', ""))
    inputs = inputs_of(validate_model(case_file.read(path)))
    assert {"odd", "wide", "tall", "matched"} <= inputs.keys() - {path.name for path in tmp_path.glob("golden/*/*")}
    assert inputs["matched"]["x_lens"][0] == 224 and inputs["largest"]["x_lens"][0] <= 7
    for model, baseline in {"strip.trtconform.toml": "of-the-case.json", "strip.onnx": "of-the-model.json"}.items():
        assert main(["check", model, "--backend", "cpu", "--no-build", "--precision", "fp16"]) == 0
        assert main(["gate", baseline, "reports/results.json"]) == 0
