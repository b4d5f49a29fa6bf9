"""Timing a decoder: a benchmark for each moment of decoding and each batch, so that the gate holds them apart."""

import pytest

from trtconform.case import Case
from trtconform.model.samples import DECODE
from trtconform.prepare.conversion import resolved
from trtconform.prepare.prompts import decoder_of, step_alone
from trtconform.pytest_plugin.benchmarks import Latency
from trtconform.runner.run_case import RunCase

MOMENTS = {"first-token": 0, "short-past": 1, "long-past": -1}
"""The position of each among the prefill and the steps."""
BATCHES = ("least-batch", "most-batch")


def time_decoding(case: Case, run_case: RunCase, latency: Latency, moment: str, batch: str) -> None:
    """Time one step, and judge the outputs of a timed round. Throughput counts the tokens that come out."""
    case = resolved(case)
    tokens = decoder_of(case).tokens
    by_batch = {len(step.sample.inputs[tokens]): step.sample for step in case.steps if step.kind == DECODE}
    if batch == BATCHES[-1] and len(by_batch) == 1:
        pytest.skip(f"all prompts of {case.name} have one batch size")
    size = min(by_batch) if batch == BATCHES[0] else max(by_batch)
    step = step_alone(case, by_batch[size], MOMENTS[moment])
    run_case(
        case.replace(lifecycle=False) if case.lifecycle else case,
        steps=[step],
        run_step=lambda engine, step: latency(engine, step.sample.inputs, items=size),
        goldens=False,
    )
    if timing := latency.record.result.timing:
        prompt = by_batch[size].inputs[tokens].shape[1] - case.decode
        past = [0, *range(prompt, prompt + case.decode)][MOMENTS[moment]]
        facts = {"batch": size, "past": past, "new": step.sample.inputs[tokens].shape[1]}
        latency.record.update(timing=timing | facts)
        latency.benchmark.extra_info.update(facts)
