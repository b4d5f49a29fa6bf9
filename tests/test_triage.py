"""Cutting a failure down, and the processes in which that is tried."""

import json
import math
import subprocess
import sys

import numpy as np
import onnx
import pytest
import zoo
from hypothesis import given
from hypothesis import strategies as st

from fixtures.patterns.findings import FINDINGS
from trtconform import (
    Case,
    CaseResult,
    Cause,
    GraphBuilder,
    Plugin,
    Precision,
    Sample,
    ShapeRange,
    Status,
    Step,
    seeded,
)
from trtconform._util.shrinking import shrink
from trtconform.backends import choice
from trtconform.model.result import Evidence
from trtconform.parallel.collectives import Collective
from trtconform.prepare.sharding import steps_on
from trtconform.processes.launcher import find_launcher
from trtconform.reference.oracle.evaluate import evaluate
from trtconform.tools.triage import bug_report
from trtconform.tools.triage.subgraphs import Subgraphs
from trtconform.tools.triage.triage import Triage


@given(st.sets(st.integers(0, 199), min_size=1, max_size=8), st.integers(1, 4))
def test_shrinking_finds_exactly_the_needed_items(needed, width):
    assert shrink(range(200), lambda kept: needed <= set(kept), math.inf, width=width) == (sorted(needed), True)


def test_shrinking_takes_care_when_either_of_two_would_do_and_stops_in_time():
    kept, _ = shrink(range(16), lambda kept: 2 in kept or 12 in kept, math.inf, width=4)
    assert kept in ([2], [12]) and shrink(range(16), bool, -math.inf) == (list(range(16)), False)


def samples(*sizes):
    return [Sample(f"n{size}", {"x": seeded.normal("x", (size, 128))}) for size in sizes]


@given(st.sets(st.integers(0, 23), min_size=1), st.booleans())
def test_a_part_computes_what_the_whole_does_and_exposes_nothing_inside(positions, dynamic):
    case = Case("whole", zoo.buried_refusal(), samples(1, 3)[: 1 + dynamic])
    part = Subgraphs(case, steps_on(case)).case(positions)
    graph, names = part.model.graph, [each.name for each in part.model.graph.output]
    assert len(graph.node) == len(positions) and not {name for node in graph.node for name in node.input} & set(names)
    whole = evaluate(case.model, case.samples[-1].inputs, also=names).values
    for name, values in evaluate(part.model, part.samples[-1].inputs).values.items():
        np.testing.assert_allclose(values, whole[name], atol=1e-5)


def reproduce(folder):
    assert (folder / "trtconform_target" / "target" / "session.py").is_file()
    done = subprocess.run([sys.executable, "reproduce.py"], cwd=folder, capture_output=True, text=True, timeout=120)
    print((folder / "README.md").read_text(), done.stdout, done.stderr)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.builder
def test_a_refused_graph_is_cut_down_to_its_node_and_reported(tmp_path):
    case = Case("buried", zoo.buried_refusal(), samples(1, 3))
    finding = Triage(case, Precision.FP32, choice.resolve("auto"), tmp_path).run()
    assert (finding.root_cause, finding.nodes) == (Cause.TENSORRT, 1)
    assert "show it: 'volumes' (Det)" in str(finding)
    assert [node.op_type for node in onnx.load(finding.folder / "model.onnx").graph.node] == ["Det"]
    code, said = reproduce(finding.folder)
    assert code == 1 and "parser refused the graph:\n  node 'volumes' (Det)" in said


@pytest.mark.builder
def test_a_sound_model_has_no_finding(tmp_path):
    case = Case("mlp", zoo.mlp(), [Sample("one", {"x": seeded.normal("x", (2, 32))})])
    assert Triage(case, Precision.BF16, choice.resolve("auto"), tmp_path).run() is None


@pytest.mark.builder
@pytest.mark.parametrize(
    ("name", "words"),
    [("CrashesWhenConfigured", "crashed"), pytest.param("SkipsTheLastElement", "wrong values", marks=pytest.mark.gpu)],
)
@pytest.mark.slow
def test_a_plugins_fault_is_the_plugins(tmp_path, name, words):
    plugin = Plugin(
        "Ramp", creator=f"rule_breakers:CreatorOf{name}", reference=lambda x: x + np.arange(3.0)[:, None, None]
    )
    op = GraphBuilder("around")
    op.nodes.append(plugin.node([op("Tanh", op.input("x", [2, 3, 4, 8]))], ["ramp"]))
    op("Sin", op("Mul", "ramp", 0.5), name="y")
    case = Case(
        "around",
        op.model({"y": [2, 3, 4, 8]}),
        [Sample("one", {"x": seeded.normal("x", (2, 3, 4, 8))})],
        plugins=[plugin],
    )
    finding = Triage(case, Precision.FP16, choice.resolve("auto"), tmp_path).run()
    assert (finding.root_cause, finding.nodes) == (Cause.PLUGIN, 1) and words in str(finding)


@pytest.mark.gpu
@pytest.mark.skipif(
    not (choice.machine.tensorrt_version() or "").startswith("1.6"), reason="a fault of TensorRT-RTX 1.6"
)
def test_a_silently_wrong_attention_is_dug_out_of_a_hundred_nodes(project):
    model = zoo.buried_attention()
    run = project.run(
        [sys.executable, "-m", "trtconform", "triage", zoo.saved(model, project.folder), "--precision=fp16"]
    )
    print(f"{len(model.graph.node)} nodes, {run.seconds:.0f} s")
    folder = project.folder / "reports/triage/model-fp16"
    assert run.code == 1 and "the fault is in TensorRT" in run.output and "wrong values" in run.output
    assert len(model.graph.node) >= 100 and len(onnx.load(folder / "model.onnx").graph.node) <= 10
    code, said = reproduce(folder)
    assert code == 1 and "elements are off by more than" in said


def test_the_script_of_a_quantized_graph_passes_once_the_fault_is_gone(tmp_path):
    """fp8 tensor cores keep about 13 bits of their sums, also in an fp32 graph."""
    case = next(each for each in FINDINGS if each.name == "fp8_convolution").case(faulty=True)
    ((name, exact),) = evaluate(case.graph, case.samples[0].inputs).values.items()
    result = CaseResult.ended(Status.WRONG_VALUES, "256 times too large")
    result = result.replace(
        evidence=Evidence({name: exact * 256}, {name: exact}, (name,), headroom=-1.0, deviation=1.0)
    )
    bug_report.write(tmp_path / "report", case, Precision.FP32, result, "cpu")
    limit = json.loads((tmp_path / "report/settings.json").read_text())["limits"][name]
    assert 2**-10 < limit / np.abs(exact).max() < 255


def test_an_output_that_the_graph_also_reads_stays_an_output():
    op = GraphBuilder("two outputs")
    op("Neg", op("Tanh", op.input("x", [1, 128]), name="inner"), name="y")
    case = Case("whole", op.model({"inner": [1, 128], "y": [1, 128]}), samples(1))
    assert [each.name for each in Subgraphs(case, steps_on(case)).case([0, 1]).model.graph.output] == ["inner", "y"]


def test_a_subgraph_keeps_the_steps_the_profiles_and_the_equal_rows():
    small, usual, large, other = samples(1, 2, 4, 9)
    steps = [Step(large), Step(small), Step(usual, equal_rows=2), Step(other, 1), Step(large, 1)]
    profiles = [{"x": ShapeRange(*((rows, 128) for rows in span))} for span in ((1, 2, 4), (4, 9, 9))]
    case = Case("whole", zoo.buried_refusal(), steps=steps, profiles=profiles)
    part = Subgraphs(case, steps).case([2])
    assert [(step.sample.name, *step[1:]) for step in part.steps] == [(step.sample.name, *step[1:]) for step in steps]
    assert [list(profile.values()) for profile in part.profiles] == [[profile["x"]] for profile in profiles]


@pytest.mark.gpu
def test_a_bug_report_with_a_collective_runs_on_two_ranks(tmp_path):
    op = GraphBuilder("summed")
    op.nodes.append(Collective("all_reduce", 2, "sum").node(op.input("x", [8]), "y"))
    case = Case("summed", op.model({"y": [8]}), [Sample("x", {"x": np.arange(8, dtype=np.float32)})])
    result = CaseResult.ended(Status.RUN_ERROR, "it was made up")
    control = bug_report.Control(case, Precision.FP32, "the same")
    bug_report.write(tmp_path / "report", case, Precision.FP32, result, "tensorrt", control)
    command = [*find_launcher().starting(2), sys.executable, "reproduce.py"]
    done = subprocess.run(command, cwd=tmp_path / "report" / "control", capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout.count("y@rank1: 0 of 8")) == (0, 2), done.stdout + done.stderr
