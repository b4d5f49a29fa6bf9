"""A pass means that all that was asked for was checked, whatever options come together."""

import dataclasses

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from planted import Options, decoder, options, prepared_for, result_of

from trtconform import Case, Cause, Status, Subject, pipeline
from trtconform.backends.cpu.backend import CpuBackend
from trtconform.execute.executing import execute
from trtconform.model.recording import ChangedRun, Ended, Run, StageEnded, Token
from trtconform.model.result import Error
from trtconform.processes.world import World

FEW = settings(max_examples=5)
GAIN = 1.04
"""In bf16 right kernels would excuse it, and a quantized graph's error budget is far wider."""


def all_on(precision, held_to="source"):
    return Options(precision, layers=True, decode=3, held_to=held_to, lifecycle=True, keep_fp32=())


def failed_subjects(result):
    return {check.subject for check in result.checks if check.failed}


@FEW
@given(options(held_to=["source", "reference"]))
@example(all_on("bf16"))
@example(all_on("bf16", "reference"))
@example(all_on("int8"))
@example(all_on("int4", "reference"))
def test_a_model_that_is_not_its_source_or_its_reference_never_passes(chosen):
    result = result_of(chosen.case(decoder(gain=GAIN)), chosen.precision)
    assert result.failed
    assert result.cause == (Cause.CONVERSION if chosen.held_to == "source" else Cause.GRAPH), str(result)


@FEW
@given(options(decode=[3]))
@example(all_on("bf16", "itself"))
@example(all_on("int8", "itself"))
def test_a_model_that_misuses_its_cache_never_passes(chosen):
    result = result_of(chosen.case(decoder(gain_on_a_past=GAIN)), chosen.precision)
    assert result.failed
    assert result.cause == Cause.GRAPH, str(result)


@FEW
@given(options(held_to=["source"]))
@example(all_on("int8"))
def test_a_model_that_lost_an_output_never_passes_unless_that_is_named(chosen):
    case = chosen.case(decoder(hidden=False))
    result = result_of(case, chosen.precision)
    assert result.status == Status.WRONG_SHAPE
    assert "--dropped-output hidden" in result.message
    assert result_of(case.replace(dropped_outputs="hidden"), chosen.precision).passed


@FEW
@given(options(precision=["int8", "fp8", "int4"]))
def test_excessive_loss_never_passes(chosen):
    result = result_of(chosen.case(decoder()).replace(max_loss=1e-4), chosen.precision)
    assert result.status == Status.EXCESSIVE_LOSS
    assert failed_subjects(result) == {Subject.LOSS}


def spoilt(arrays, name):
    return {**arrays, name: np.flip(arrays[name], -1).copy()}


def with_a_fault(entry, draw):
    """The entry as a faulty engine would have left it, or None if it has nothing that could be wrong."""
    if isinstance(entry, Run | Token) and entry.debug and draw(st.booleans()):
        trace = entry.debug.trace
        tensor = draw(st.sampled_from(["shares", "mixed"]))
        trace = dataclasses.replace(trace, named={**trace.named, tensor: trace.named[tensor] * 1.5})
        return [dataclasses.replace(entry, debug=dataclasses.replace(entry.debug, trace=trace))]
    if isinstance(entry, Run | Token):
        return [dataclasses.replace(entry, outputs=spoilt(entry.outputs, draw(st.sampled_from(["logits", "hidden"]))))]
    if isinstance(entry, Ended):
        return [Ended(Error("RunError", Status.RUN_ERROR, "the GPU reported an error"))]
    return None


@settings(max_examples=8)
@given(options(), st.data())
def test_a_right_recording_passes_and_none_with_a_fault_or_a_gap_does(chosen, data):
    prepared = prepared_for(chosen.case(decoder()), chosen.precision)
    entries = list(execute(prepared, CpuBackend(), World()))

    def judged(recording):
        return pipeline.judge_recording(prepared, recording, "cpu", World())

    right = judged(entries)
    assert right.passed, str(right)
    assert not right.open_items

    run = next(entry for entry in entries if isinstance(entry, Run))
    for kind in (Run, Token, StageEnded, Ended):
        if not (places := [at for at, entry in enumerate(entries) if isinstance(entry, kind)]):
            continue
        at = data.draw(st.sampled_from(places))
        faulty = with_a_fault(entries[at], data.draw)
        if kind is StageEnded:
            changed = ChangedRun("rebuild", run.position, spoilt(run.outputs, "logits"), run.outputs, False)
            faulty = [changed, entries[at]]
        assert judged([*entries[:at], *faulty, *entries[at + 1 :]]).failed, kind
        assert not judged([*entries[:at], *entries[at + 1 :]]).passed, kind


def test_every_option_is_on_the_checklist():
    items = {str(item): item for item in prepared_for(all_on("bf16").case(decoder()), "bf16").checklist}
    outputs = ["logits", "present.key", "present.value", "hidden"]
    assert set(items) == {
        "engine",
        "the source model's outputs",
        "the source model's shapes",
        "inner tensors against the source model",
        *(f"output {name!r} against the source model" for name in outputs),
        "every token",
        *(f"decoding {name!r} against the source model's long prefill" for name in outputs),
        "kernels against the inputs of each kernel",
        "lifecycle 'rebuild' against the engine's first answers",
    }
    assert items["every token"].tokens == 3
    assert items["output 'logits' against the source model"].samples == ("prompt5", "prompt9")


def test_every_field_of_a_case_has_been_thought_of():
    """A new field needs an item, a refusal, or a place among those that only say how to build or where to write."""
    items = {"source", "samples", "steps", "profiles", "sharding", "shard", "placements", "reference", "tolerances"}
    items |= {"against", "dropped_outputs", "layers", "lifecycle", "max_loss", "decode", "cache", "engine", "outputs"}
    items |= {"dataset", "metrics", "max_drop"}
    settings = {
        "postprocess",
        "calibration",
        "name",
        "notes",
        "keep_fp32",
        "plugins",
        "builder",
        "goldens",
        "save_model",
    }
    assert {field.name for field in dataclasses.fields(Case)} == items | settings


@pytest.mark.parametrize(("layers", "status"), [(True, Status.NOT_JUDGED), (None, Status.PASSED)])
def test_kernels_that_cannot_be_seen_are_no_pass_where_they_were_asked_for(layers, status):
    chosen = Options("fp16", layers, decode=0, held_to="itself", lifecycle=False, keep_fp32=())
    prepared = prepared_for(chosen.case(decoder()), "fp16", kernels_by_default=True)

    def unseen(entry):
        if not isinstance(entry, Run):
            return entry
        return dataclasses.replace(entry, debug=dataclasses.replace(entry.debug, trace=None, obstacle="no room"))

    recording = map(unseen, execute(prepared, CpuBackend(), World()))
    result = pipeline.judge_recording(prepared, recording, "cpu", World())
    assert result.status == status
    assert "not judged kernel by kernel: no room" in str(result)
    assert any(item.subject == Subject.KERNELS for item in result.checklist) == bool(layers)


def test_a_result_without_the_checks_of_one_rank_is_no_pass():
    chosen = Options("fp32", False, decode=0, held_to="itself", lifecycle=False, keep_fp32=())
    result = result_of(chosen.case(decoder()), "fp32")
    on_two = [dataclasses.replace(item, ranks=2) for item in result.checklist]
    assert result.replace(rank=None).passed
    assert result.replace(rank=None, ranks=2, checklist=tuple(on_two)).status == Status.NOT_JUDGED
