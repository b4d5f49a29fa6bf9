"""Generated graphs, the patterns, and the search."""

import itertools
import math
import os
import re
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trtconform
from trtconform import Precision, retype
from trtconform._util import tensors
from trtconform.backends import choice, machine
from trtconform.cli.main import main
from trtconform.graph.signature import Signature
from trtconform.model.precision import DEFAULT_PRECISIONS
from trtconform.model.samples import Precomputed
from trtconform.prepare.sharding import unrolled
from trtconform.reference.oracle.evaluate import evaluate
from trtconform.runner.run import Runner
from trtconform.runner.worker import run_on_cpu
from trtconform.status import Status
from trtconform.tools.fuzz import search
from trtconform.tools.fuzz.patterns import PATTERNS
from trtconform.tools.fuzz.recipes import Recipe, Step, compose, generate, realize
from trtconform.tools.fuzz.sampled_graph import InvalidGraph, SampledGraph
from trtconform.tools.fuzz.simplifying import neighbours, simplify
from trtconform.tools.triage.symptoms import is_clear

HUNT = [sys.executable, "-m", "trtconform", "hunt"]


def recipe_of(seed, trial):
    return generate(seed, trial, DEFAULT_PRECISIONS, (1, 2))


@given(st.integers(0, 10**6), st.integers(0, 10**6))
def test_a_generated_graph_is_valid_and_tells_a_sound_engine_from_a_wrong_one(seed, trial):
    recipe = recipe_of(seed, trial)
    made, case = realize(recipe)
    assert made == recipe and case.digest == realize(recipe_of(seed, trial))[1].digest
    whole = unrolled(case).replace(samples=case.samples[:1])
    onnx.checker.check_model(whole.model, full_check=True)

    # Unlike the baseline, this engine fuses what it can, computes in fp32, and rounds only its outputs.
    session = onnxruntime.InferenceSession(whole.model.SerializeToString())
    types = Signature.of(retype(whole.graph, recipe.precision, keep_fp32=whole.keep_fp32).graph).outputs
    fused = dict(zip(types, session.run(None, dict(whole.samples[0].inputs)), strict=True))

    sound = {name: tensors.convert(values, types[name].dtype) for name, values in fused.items()}
    wrong = {name: tensors.convert(1.5 * values + 1, types[name].dtype) for name, values in fused.items()}
    twice = whole.replace(steps=2 * [trtconform.Step(whole.samples[0])], outputs=[*map(Precomputed, (sound, wrong))])
    result = run_on_cpu(twice, recipe.precision)
    first_wrong_step = result.failed_step if result.failed else None
    assert first_wrong_step == 1 or (result.status, result.failed_step) == (Status.NOT_JUDGED, 0), f"{recipe}: {result}"


def test_the_graphs_vary_and_are_the_same_in_every_process():
    recipes = [recipe_of(0, trial) for trial in range(150)]
    assert {step.pattern for each in recipes for step in each.steps} == set(PATTERNS)
    assert {(each.precision, each.ranks) for each in recipes} == {(p, n) for p in DEFAULT_PRECISIONS for n in (1, 2)}
    script = "from test_hunt import *; print([realize(recipe_of(0, n))[1].digest for n in range(30)])"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "7"}
    said = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True).stdout
    assert said.strip() == str([realize(each)[1].digest for each in recipes[:30]])


def test_simplifying_leaves_just_what_matters_and_a_neighbour_lacks_it():
    attention = Step("attention", (("heads", 2), ("mask", "causal"), ("size", 16)))
    whole = Recipe(
        (Step("softmax"), attention, Step("products", (("count", 2),))), (("batch", 3), ("length", 7)), ranks=2
    )

    def fails(recipe):
        return ("length", 7) in recipe.shared and any(("mask", "causal") in step.choices for step in recipe.steps)

    plain = simplify(realize(whole)[0], fails, math.inf)
    assert str(plain) == "attention(mask=causal) with length=7, in fp32"
    assert str(next(neighbours(plain))) == "attention() with length=7, in fp32"
    assert simplify(whole, fails, -math.inf) == whole


@pytest.mark.parametrize(("error", "clear"), [(1e-5, False), (0.1, True), (np.nan, True)])
def test_an_approximation_is_a_close_call_and_a_visible_error_is_a_fault(error, clear):
    case = compose("relu", ("pointwise", {}))
    ((name, values),) = evaluate(case.model, case.samples[0].inputs).values.items()
    values[0] += error
    outcome = run_on_cpu(case.replace(outputs=[Precomputed({name: values.astype(np.float32)})]), Precision.FP32)
    assert outcome.status == Status.WRONG_VALUES and is_clear(outcome, Precision.FP32) == clear


def transposed_convolutions(count):
    """Trials of two patterns, without what TensorRT-RTX refuses."""
    texts = (str(generate(0, trial, [Precision.BF16], [1])) for trial in itertools.count())
    found = (
        trial
        for trial, text in enumerate(texts)
        if "ConvTranspose" in text and text.count("then") == 1 and not re.search("dilation|attention|unit", text)
    )
    return ",".join(str(next(found)) for _ in range(count))


@pytest.mark.builder
@pytest.mark.skipif(not (machine.tensorrt_version() or "").startswith(("1.6", "1.7")), reason="a fault of TensorRT-RTX")
@pytest.mark.slow
def test_two_graphs_with_one_fault_give_one_report_with_a_control_and_the_seed_replays(project):
    command = [*HUNT, "--seed=0", "--precision=bf16", "--ranks=1", f"--only={(trials := transposed_convolutions(2))}"]
    run = project.run(command)
    assert run.code == 1 and f"1. build error in ConvTranspose: trials {trials}" in run.output
    assert "graph:   convolution(operator=ConvTranspose), in bf16 (1 node)" in run.output
    (folder,) = (project.folder / "reports/hunt/seed0").iterdir()
    codes = [
        subprocess.run([sys.executable, "reproduce.py"], cwd=each).returncode for each in (folder, folder / "control")
    ]
    assert codes == [1, 0]
    said = [
        [line for line in each.output.splitlines() if line[:1] != "["]
        for each in (run, project.run([*command, "--workers=1"]))
    ]
    assert said[0] == said[1]


@pytest.mark.builder
def test_an_interrupted_hunt_says_how_far_it_came_and_leaves_no_process(project):
    process = project.start([*HUNT, "--seed=3", "--ranks=2", "--workers=1"])
    project.await_output(process, "seed 3")
    deadline = time.monotonic() + 60
    while len(project.processes()) < 4 and time.monotonic() < deadline:
        time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    run = project.finish(process)
    assert run.code == 130 and "distinct fault" in run.output and "Traceback" not in run.output


@pytest.mark.builder
@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["--minutes=0", "--ranks=1"], 3, "nothing was checked"),
        (["--only=3"], 2, "Give its --seed too"),
        (["--ranks=1", "--report-dir=file"], 2, "Choose a writable folder"),
    ],
)
def test_a_hunt_that_cannot_check_anything_is_not_green(tmp_path, monkeypatch, capsys, arguments, code, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    assert main(["hunt", *arguments]) == code and words in "".join(capsys.readouterr())


@pytest.mark.builder
def test_a_graph_that_the_end_of_the_hunt_cuts_short_is_no_hang(monkeypatch):
    class HoldsUpItsWorker:
        def __reduce__(self):
            return time.sleep, (600,)

    recipe, case = realize(Recipe((Step("attention"),)))
    case = case.replace(notes=[HoldsUpItsWorker()])
    with Runner.for_search(choice.resolve("auto"), 1) as runner:
        hunt = search.Search(runner, 0, [Precision.FP32], [1], timeout=0.05)
        assert hunt._attempt(recipe, case).status == Status.TIMED_OUT
        monkeypatch.setattr(search.Search, "_deadline", property(lambda self: time.monotonic() + 0.05))
        hunt.timeout = 60
        assert hunt._attempt(recipe, case).message == "the hunt ended first"


OWN_CASES = """
    import pytest
    from fixtures.patterns.findings import FINDINGS
    from trtconform.tools.fuzz.recipes import compose

    (crashing,) = (each.case(faulty=True) for each in FINDINGS if each.name == "masked_attention_before_loop")
    CASES = [compose("before", ("softmax", {})), crashing, compose("after", ("products", {}))]

    @pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
    def test_own(case, conforms):
        conforms(case)
"""


@pytest.mark.builder
@pytest.mark.skipif(not (machine.tensorrt_version() or "").startswith(("1.6", "1.7")), reason="a fault of TensorRT-RTX")
def test_a_crash_of_tensorrt_costs_one_case(project):
    project.copy_suites()
    project.write("suites/test_own.py", OWN_CASES)
    run = project.pytest("suites/test_own.py", "--precision=fp16", "--workers=1")
    assert list(run.outcomes.values()) == ["passed", "failed", "passed"] and "killed by SIGSEGV" in run.output
    assert run.test("before_loop]")["error"]["failure"] == "crashed"


def test_weights_that_would_not_fit_in_memory_are_never_drawn():
    with pytest.raises(InvalidGraph, match="more than"):
        SampledGraph().weights(350_000, 350_000)
