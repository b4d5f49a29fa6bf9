"""Decoders: their dependent axes, and a prefill with single steps after it."""

import itertools
import json

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fixtures.decoder import CAPACITY, STALE_SLOT, Fault, decoder_case, decoder_model
from trtconform import Case, Cause, GraphBuilder, Precision, Sample, ShapeRange, TrtconformError
from trtconform.backends.cpu.backend import CpuEngine
from trtconform.cli.main import main
from trtconform.graph.decoder import Decoder, Role
from trtconform.graph.input_axes import InputAxes
from trtconform.graph.loading import load_graph
from trtconform.pipeline import Options
from trtconform.prepare.conversion import resolved
from trtconform.prepare.profiles import profiles_of
from trtconform.reference.oracle.evaluate import evaluate
from trtconform.runner.worker import run_here
from trtconform.sources.loaded_model import LoadedModel
from trtconform.sources.spec import CaseSpec
from trtconform.sources.tokens import TokenBudget
from trtconform.sources.validation import validate_model

PROMPT = Sample("prompt", {"input_ids": np.array([[3, 1, 4, 1, 5]])})
MASK = "attention_mask"
KEY = "past_key_values.0.key"


def decoded(model, steps=3, sample=PROMPT, precision=Precision.FP32, **fields):
    return run_here(Case("lm", model, [sample], decode=steps, **fields), precision, "cpu")


def renamed(model, tensors=lambda name: name, axes=lambda name: name):
    graph = load_graph(model)
    for value in (*graph.graph.inputs, *graph.graph.outputs):
        value.name = tensors(value.name)
        for axis, dim in enumerate(dims := value.shape.copy()):
            dims[axis] = dim if isinstance(dim, int) else axes(dim.value)
        value.shape = dims
    return graph


def loaded(tmp_path, **keys):
    onnx.save(decoder_model(), tmp_path / "lm.onnx")
    return LoadedModel(CaseSpec(folder=tmp_path, model="lm.onnx", goldens=False, **keys))


def past_and_new(step):
    return step.sample.inputs[KEY].shape[2], step.sample.inputs["input_ids"].shape[1]


@pytest.mark.parametrize("axes", [{"batch": "a", "new": "b", "past": "c", "total": "d"}.get, lambda name: None])
def test_the_mask_is_as_long_as_past_and_new_whatever_the_axes_are_called(axes):
    found = InputAxes(renamed(decoder_model(), axes=axes))
    past, new = found.growth
    shapes = found.shapes(dict.fromkeys(found.names, 2) | {past: 5, new: 3})
    assert shapes[MASK] == (2, 8)
    assert shapes["position_ids"] == (2, 3)
    assert shapes["past_key_values.1.value"] == (2, 2, 5, 8)


def test_an_encoders_mask_is_no_sum():
    op = GraphBuilder("g")
    op("Concat", op.input("past", ["b", "p", 4]), op.input("x", ["b", "n", 4]), axis=1, name="present")
    op("Mul", op.input("memory", ["b", "m", 4]), op.input("keep", ["b", "m", 1]), name="y")
    assert InputAxes(load_graph(op.model({"present": None, "y": None}))).names == ["b", "p", "n", "m"]


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 40), st.integers(1, 40)), min_size=1, max_size=5))
def test_profiles_cover_their_samples_and_have_corners_that_add_up(sizes):
    axes = InputAxes(load_graph(decoder_model()))
    samples = [axes.shapes({"batch": batch, "past": past, "new": new}) for batch, past, new in sizes]
    profiles = axes.spanning(samples)
    for shapes in samples:
        assert any(all(span.covers(shapes[name]) for name, span in profile.items()) for profile in profiles)
    for profile, corner in itertools.product(profiles, ("min", "opt", "max")):
        shapes = {name: getattr(span, corner) for name, span in profile.items()}
        assert shapes[MASK][1] == shapes[KEY][2] + shapes["input_ids"][1]


def test_a_prefill_and_a_step_get_a_profile_each():
    axes = InputAxes(load_graph(decoder_model()))
    shapes = [axes.shapes({"batch": 1, "past": past, "new": new}) for past, new in ((0, 9), (9, 1))]
    samples = [Sample(str(at), {name: np.ones(own[name], int) for name in own}) for at, own in enumerate(shapes)]
    assert [own[MASK].max for own in profiles_of(Case("lm", decoder_model(), samples))] == [(1, 9), (1, 10)]


def test_the_sweep_has_an_empty_past_one_token_on_a_long_past_and_padding(tmp_path):
    model = validate_model(loaded(tmp_path, profiles=({"new": [1, 4, 8], "past": [0, 8, 24]},)).spec)
    steps = {step.kind: step for step in model.steps}
    assert model.spec.skip == ()
    assert past_and_new(steps["prefill"]) == (0, 8)
    assert past_and_new(steps["one-token"]) == (24, 1)
    assert steps["padded"].sample.inputs[MASK].sum(1).tolist() == [12, 8]
    assert steps["padded"].sample.inputs["position_ids"][:, 0].tolist() == [8, 4]


def test_a_token_budget_gives_a_profile_for_prefills_and_one_for_steps(tmp_path):
    model = loaded(tmp_path, tokens=TokenBudget(max_batch=2, max_sequence=32, max_input=16))
    assert {(0, 16), (31, 1)} <= set(map(past_and_new, model.steps))
    assert [profile[MASK].max for profile in model.case().profiles] == [(2, 16), (2, 32)]


@pytest.mark.parametrize(
    "ranges", [{"total": [1, 8, 20]}, {"total": [1, 8, 20], "past": [0, 4, 19], "new": [1, 4, 20]}]
)
def test_a_range_for_the_total_limits_the_samples(tmp_path, ranges):
    assert max(sum(past_and_new(step)) for step in loaded(tmp_path, profiles=(ranges,)).steps) == 20


def test_each_step_takes_the_token_that_the_reference_finds_likeliest():
    case = resolved(Case("lm", decoder_model(), [PROMPT], decode=4))
    (sample,) = case.samples
    likeliest = evaluate(case.graph, sample.inputs).values["logits"].argmax(-1)
    assert sample.inputs["input_ids"].tolist() == [[3, 1, 4, 1, 5, *likeliest[0, 4:8]]]


def test_a_result_has_the_figures_of_each_step():
    result = decoded(decoder_model(), precision=Precision.BF16)
    assert result.passed, str(result)
    (prompt,) = result.decoding
    assert [step.past for step in prompt.steps] == [0, 5, 6, 7]
    assert all(1e-3 < step.error < 3e-2 and 0 < step.kl < 1e-2 for step in prompt.steps)
    assert "a prompt of 5 tokens and 3 more, batch 1; top-1 agreement" in str(result)


def test_a_fault_of_the_graph_is_named_by_step_and_layer():
    result = decoded(decoder_model(Fault.STALE_ENTRY), 7)
    assert f"first goes wrong at token 5 of 7, on a past of {STALE_SLOT}, in the cache of layer 1" in result.message
    assert result.cause == Cause.GRAPH
    assert "in ONNX Runtime too, the tokens do not add up to one long prefill" in result.message
    assert result.decoding[0].first_wrong_output == "present.1.value"


@pytest.mark.parametrize("in_place", [False, True])
def test_an_old_entry_that_a_later_step_spoils_is_that_steps_fault(monkeypatch, in_place):
    """No logit depends on it, as it comes after the last step's attention."""
    load = CpuEngine.compute

    def spoiling(engine, inputs, names=None):
        outputs = load(engine, inputs, names)
        if inputs["position_ids"].tolist() == [[7]]:
            outputs["present.0.key"][0, 1, 2] = 0
        return outputs

    monkeypatch.setattr(CpuEngine, "compute", spoiling)
    (prompt,) = decoded(decoder_model(in_place=in_place)).decoding
    assert (prompt.first_wrong_step, prompt.first_wrong_output) == (3, "present.0.key")


def test_a_cache_is_found_in_the_graph_where_names_say_nothing():
    numbers = itertools.count()
    model = renamed(decoder_model(), tensors=lambda name: f"t{next(numbers)}")
    decoder = Decoder(model, {})
    assert decoder.cache == {"t3": "t8", "t4": "t9", "t5": "t10", "t6": "t11"}
    assert [decoder.roles[name] for name in ("t0", "t1", "t2")] == [Role.TOKENS, Role.MASK, Role.POSITIONS]


def test_the_pairs_that_the_user_names_are_used():
    swapped = {KEY: "present.1.key", "past_key_values.1.key": "present.0.key"}
    assert decoded(decoder_model(), cache=swapped).decoding[0].first_wrong_step == 1


@pytest.mark.parametrize("fault", [None, Fault.POSITIONS])
def test_logits_for_the_last_token_only(fault):
    model = decoder_model(fault)
    op = GraphBuilder("last")
    op("Gather", "logits", op.constant([-1], "last"), axis=1, name="last_logits")
    model.graph.node.extend(op.nodes)
    model.graph.initializer.extend(op.weights.values())
    model.graph.output[0].name = "last_logits"
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 1
    result = decoded(model, 2)
    assert result.decoding[0].first_wrong_step == (1 if fault else None)
    assert {"prompt-prefill", "prompt-step1", "prompt-step2"} <= {check.sample for check in result.checks}


def test_padding_before_a_prompt_raises_no_alarm():
    prompts = Sample("left", {"input_ids": np.array([[3, 1, 4], [0, 0, 5]]), MASK: np.array([[1, 1, 1], [0, 0, 1]])})
    result = decoded(decoder_model(), sample=prompts, precision=Precision.FP16)
    assert result.passed, str(result)


@pytest.mark.slow
def test_the_last_step_is_judged_kernel_by_kernel_too():
    result = decoded(decoder_model(), layers=True)
    assert result.passed, str(result)
    assert "prompt-step3" in {check.sample for check in result.checks}


@pytest.mark.slow
def test_a_quantized_decoder():
    result = run_here(decoder_case(), Precision.INT8, "cpu")
    assert result.passed, str(result)


def narrow_profile():
    (profile,) = InputAxes(load_graph(decoder_model())).spanning(
        [InputAxes(load_graph(decoder_model())).shapes({"batch": 1, "past": 0, "new": 5})]
    )
    return [profile | {MASK: ShapeRange((1, 1), (1, 5), (1, 5))}]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"steps": -1}, "from 1 to 4096"),
        ({"steps": 40}, "cannot run token 34 of a sequence"),
        ({"steps": CAPACITY, "model": decoder_model(in_place=True)}, "the cache holds 32 tokens"),
        ({"cache": {"nothing": "logits"}}, "Name an input, and then an output"),
        ({"sample": Sample("text", {"ids": np.ones((1, 3), int)})}, "as 'input_ids'"),
        ({"sample": Sample("mask", {"input_ids": np.ones((1, 3), int), MASK: np.ones((1, 2))})}, "not a mask"),
        ({"profiles": narrow_profile()}, "no profile covers token 1"),
    ],
)
def test_bad_requests_are_refused(fields, message):
    with pytest.raises(TrtconformError, match=message):
        decoded(**{"model": decoder_model(), **fields})


def test_a_model_without_a_cache_is_refused():
    op = GraphBuilder("g")
    op("Relu", op.input("x", [1, 4]), name="y")
    with pytest.raises(TrtconformError, match="no KV cache"):
        decoded(op.model({"y": [1, 4]}))


def test_check_decodes_a_prompt_from_a_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(decoder_model(Fault.POSITIONS), "lm.onnx")
    np.savez("prompt.npz", **PROMPT.inputs)
    assert main(["check", "lm.onnx", "--decode=3", "--inputs=prompt.npz", "--precision=fp16", "--no-build"]) == 1
    assert "WRONG at 1 of 3" in capsys.readouterr().out
    (test,) = json.loads((tmp_path / "reports" / "results.json").read_text())["tests"]
    assert test["decoding"][0]["first_wrong_output"] == "present.0.key"


@pytest.mark.parametrize(("scale", "passes"), [(0.0, True), (0.1, False)])
def test_random_nodes_are_judged_where_they_do_not_matter(tmp_path, scale, passes):
    op = GraphBuilder("voice")
    x = op.input("x", [4, 16])
    op("Add", op("Tanh", x), op("Mul", op("RandomNormalLike", x), op.input("noise", [1])), name="y")
    onnx.save(op.model({"y": [4, 16]}), tmp_path / "voice.onnx")
    np.savez(tmp_path / "in.npz", x=np.linspace(-2, 2, 64).reshape(4, 16), noise=[scale])
    spec = CaseSpec(folder=tmp_path, model="voice.onnx", samples=("in.npz",), goldens=False, layers=True)
    if not passes:
        with pytest.raises(TrtconformError, match="is random, so output 'y' changes from run to run"):
            validate_model(spec)
        return
    for precision in (Precision.FP32, Precision.BF16):
        result = run_here(validate_model(spec).case(), precision, "cpu")
        assert result.passed, str(result)


def test_goldens_of_another_sweep_still_serve_a_decoder(tmp_path):
    """The oldest goldens began the past at one token, and have none of a decoder's own samples."""
    onnx.save(decoder_model(), tmp_path / "lm.onnx")
    skipped = ("optimal", "largest", "odd", "batch1", "equal-rows", "one-token", "padded")

    def case(profile, skip):
        spec = CaseSpec(folder=tmp_path, model="lm.onnx", profiles=(profile,), skip=skip)
        return LoadedModel(spec).case(own_goldens=True)

    released = case({"new": [1, 2, 3], "past": [1, 16, 64]}, (*skipped, "prefill"))
    assert run_here(released, Precision.FP32, "cpu", Options(updates_goldens=True)).passed
    result = run_here(case({"new": [1, 2, 3]}, skipped), Precision.FP32, "cpu")
    assert result.passed
    assert {check.sample for check in result.checks} == {None, "smallest", "prefill"}
    assert "lm has goldens for other inputs; its oracle was run on the spot" in result.notes
