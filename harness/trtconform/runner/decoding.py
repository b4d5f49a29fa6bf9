"""The decoder's part in the loop: a prefill and single steps after each long sample, held to the long sample's values.

A causal model gives the same logits and the same cache whether it takes its tokens at once or one at a time. So one
run of the oracle judges all steps, and a fault in the graph's own use of its cache shows without a second model.
"""

import bisect
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence

from trtconform._util import tensors
from trtconform._util.tensors import Tensors
from trtconform.backends.base import Engine
from trtconform.backends.cpu.backend import open_engine
from trtconform.case import Case
from trtconform.compare.assess import assess
from trtconform.compare.expected import Expectation
from trtconform.compare.similarity import kl_divergence, relative_error, same_top1
from trtconform.compare.verdict import OutputVerdict
from trtconform.errors import Mismatch, NotJudged
from trtconform.graph.retype import retype
from trtconform.model.decoded import Decoded, DecodedStep
from trtconform.model.kernel_verdict import LayersVerdict
from trtconform.model.samples import DECODE, Precomputed, Sample, Step
from trtconform.parallel.unrolling import by_rank
from trtconform.processes import job
from trtconform.reference.expectation import expect
from trtconform.runner.judge import JUDGING, Judge
from trtconform.runner.placed import PlacedEngine
from trtconform.runner.received import as_received
from trtconform.runner.transcript import Transcript
from trtconform.sources.decoding import covers, decoder_of, single_steps

LONG_PREFILL = "reference's long prefill"
"""What the checks of decoding are against."""
JudgeStep = Callable[[Step, Precomputed, Judge], None]


class Decoding:
    """Carries the cache from step to step, and judges each prompt's steps after the last.

    Args:
        case: The loop's.
        judge: The loop's.
        judge_step: Judges a step from its own inputs, as any other sample is judged.
        watched: Whether the engine is judged kernel by kernel. That is done on the last step.
    """

    def __init__(self, case: Case, judge: Judge, judge_step: JudgeStep, *, watched: bool) -> None:
        self._case = case
        self._judge = dataclasses.replace(judge, triage=None, save_to=None)
        self._judge_step = judge_step
        self._watched = watched and not case.came_sharded
        self.blamed_graph = False
        """Whether a failure was shown to be that of the graph, and of no engine."""
        self._on_device: Tensors = {}
        self._seconds = 0.0
        self._prompt: _Prompt | None = None

    def steps(self, steps: Sequence[Step]) -> Iterator[tuple[int, Step]]:
        """`steps` and those that follow from them, each with the position of the one that it follows from."""
        for index, step in enumerate(steps):
            if step.kind != DECODE or not self._case.decode:
                yield index, step
                continue
            if covers(self._case.profiles, {name: array.shape for name, array in step.sample.inputs.items()}):
                yield index, step
            self._prompt = _Prompt(self._case.unrolled(), step.sample, self._judge)
            for single in self._prompt.steps:
                if self._prompt:
                    yield index, single

    def run(self, engine: Engine, step: Step) -> Tensors:
        """One of the single steps. This rank's cache goes in where the last step left it; a copy is judged."""
        carried = {past: self._on_device[present] for past, present in (step.carried or {}).items()}
        placed = PlacedEngine.of(engine)
        inputs = placed.split(step.sample.inputs) | carried
        bindings = placed.local.prepare(inputs)
        self._seconds = bindings.run()
        self._on_device = bindings.outputs(on_device=True)
        if self._prompt and any(step is first for first in self._prompt.steps[:2]):
            self._seconds = placed.local.prepare(inputs).run()  # the first run in a profile compiles kernels
        return placed.join({name: tensors.to_host(value) for name, value in self._on_device.items()})

    def judge(self, step: Step, own: Tensors) -> None:
        """After each single step, with what `run` gave."""
        job.stage(JUDGING, self._judge.timeout)
        whole = self._case.unrolled()
        outputs = own if whole is self._case else by_rank(self._judge.world.allgather(own), whole.graph)
        prompt = self._prompt
        assert prompt is not None
        alone = prompt.with_past(step)
        try:
            prompt.add(outputs, self._seconds)
        except NotJudged:  # the oracle has failed, and would in each further step
            self._prompt = None
            raise
        last = step is prompt.steps[-1]
        try:
            if not prompt.transcript.covers_every_step or (last and self._watched):
                self._judge_step(alone, Precomputed(own), dataclasses.replace(self._judge, goldens=False))
        except Mismatch as mismatch:
            prompt.wrong_alone.setdefault(prompt.transcript.steps - 1, mismatch)
        prompt.measure(alone, outputs)
        if last:
            try:
                prompt.conclude(self._judge.record.layers if self._watched else None)
            finally:
                self.blamed_graph |= prompt.blamed_graph


class _Prompt:
    """The decoding of one sample."""

    def __init__(self, case: Case, sample: Sample, judge: Judge) -> None:
        self._case = case
        self._sample = sample
        self._judge = judge
        self._decoder = decoder_of(case)
        self._kept = self._decoder.kept(sample.inputs)
        self._last: Tensors = {}
        self._seconds = 0.0
        self._measured: list[DecodedStep] = []
        self.steps = list(single_steps(self._decoder, sample, case.decode))
        self.wrong_alone: dict[int, Mismatch] = {}
        self.blamed_graph = False

    @functools.cached_property
    def _expectation(self) -> Expectation:
        return self._with_values(self._sample)

    @functools.cached_property
    def transcript(self) -> Transcript:
        return Transcript(self._decoder, self._kept, self._expectation.outputs)

    def _with_values(self, sample: Sample) -> Expectation:
        """A golden keeps only a sketch of a large output."""
        found = self._judge.expectation(self._case, sample)
        if any(output.sketch for output in found.outputs.values()):
            return self._judge.world.once(lambda: expect(self._case, sample.inputs, self._judge.precision))
        return found

    def with_past(self, step: Step) -> Step:
        """The next step, with the engine's own cache among its inputs."""
        past = {name: self._last[present] for name, present in (step.carried or {}).items()}
        return Step(Sample(step.sample.name, {**step.sample.inputs, **past}, needs_golden=False))

    def add(self, outputs: Tensors, seconds: float) -> None:
        self.transcript.add(outputs)
        self._last = outputs
        self._seconds = seconds

    def measure(self, alone: Step, outputs: Tensors) -> None:
        """The figures of the step that was added last."""
        name = self._decoder.logits
        span = self.steps[len(self._measured)].tokens
        assert span is not None
        actual = outputs[name]
        if self.transcript.is_per_token(name):
            kept = self._kept[:, span]
            actual = actual[kept]
            expected = tensors.to_host(self._expectation.outputs[name].values)[:, span][kept]
        else:
            expected = tensors.to_host(self._with_values(alone.sample).outputs[name].values)
        self._measured.append(
            DecodedStep(
                past=span.start,
                error=_finite(relative_error(actual, expected)),
                top1=float(same_top1(actual, expected).mean()),
                kl=_finite(float(kl_divergence(actual, expected).mean())),
                seconds=self._seconds,
            )
        )

    def conclude(self, layers: LayersVerdict | None) -> None:
        """Record the verdict on all steps, and raise it if one is wrong. Right kernels excuse a small excess."""
        case = self._case
        outputs = self.transcript.until(case.decode)
        decoded = Decoded(sample=self._sample.name, batch=len(self._kept), steps=tuple(self._measured))
        record = self._judge.record.decoding
        record.append(decoded)
        adapt = functools.partial(as_received, outputs=outputs) if case.engine else None
        vouching = layers if layers and layers.vouches and not self.wrong_alone else None
        try:
            self._judge.check(case, self._sample, outputs, adapt=adapt, layers=vouching, against=LONG_PREFILL)
        except Mismatch as mismatch:
            if self._expectation.unstable or not (found := self._first_wrong(self.transcript)):
                raise
            number, output = found
            if number <= min(self.wrong_alone, default=number):
                record[-1] = dataclasses.replace(decoded, first_wrong_step=number, first_wrong_output=output.name)
                text = f"{self._where(number)}{self._layer(output.name)}: {output}\n{self._cause()}\n{decoded}"
                raise Mismatch(text, failure=mismatch.failure) from None
        if self.wrong_alone:
            number, first = min(self.wrong_alone.items())
            record[-1] = dataclasses.replace(decoded, first_wrong_step=number)
            raise Mismatch(f"{self._where(number)}, judged from its own inputs: {first}", failure=first.failure)

    def _first_wrong(self, transcript: Transcript) -> tuple[int, OutputVerdict] | None:
        """The first step up to which the outputs fail, and the first of those in the order of the layers."""

        def wrong(step: int) -> list[OutputVerdict]:
            outputs = transcript.until(step)
            verdict = assess(
                outputs,
                as_received(self._expectation, outputs),
                tolerances=self._case.tolerances,
                arithmetic=self._judge.record.arithmetic,
            )
            return [output for output in verdict.outputs if output.wrong]

        if not wrong(transcript.steps):
            return None
        step = bisect.bisect(range(transcript.steps), False, key=lambda step: bool(wrong(step)))
        return step, min(wrong(step), key=lambda output: output.name not in self._decoder.cache.values())

    def _where(self, number: int) -> str:
        step = f"step {number} of {self._case.decode}, on a past of {self._measured[number].past} tokens"
        subject = f"{self._case.name} {self._sample.name} in {self._judge.precision}"
        return f"{subject}: decoding is first wrong in {step if number else 'the prefill'}"

    def _layer(self, output: str) -> str:
        if output not in self._decoder.cache.values():
            return ", after the last layer's cache"
        number = re.search(r"\d+", output)
        return f", in the cache of layer {number[0]}" if number else ", in the cache"

    def _cause(self) -> str:
        """ONNX Runtime takes the same steps, to tell the graph's faults from the engine's."""
        case = self._case
        precision = self._judge.precision
        if any("@rank" in name for name in self._expectation.outputs):
            return "The steps do not add up to one long prefill."
        engine = open_engine(retype(case.graph, precision, keep_fp32=case.keep_fp32).graph, precision)
        self.blamed_graph = self._fails(engine, self.steps)
        if not self.blamed_graph:
            return "The graph is right: in ONNX Runtime, on one rank, it takes these steps as it should."
        if self._fails(engine, [Step(self._sample)]):
            return "The graph is at fault: in ONNX Runtime even one long prefill differs from the reference."
        return "The graph is at fault: in ONNX Runtime one long prefill is right, and these steps differ from it."

    def _fails(self, engine: Engine, steps: Sequence[Step]) -> bool:
        transcript = Transcript(self._decoder, self._kept, self._expectation.outputs)
        outputs: Tensors = {}
        for step in steps:
            past = {name: outputs[present] for name, present in (step.carried or {}).items()}
            outputs = engine.run({**step.sample.inputs, **past})
            transcript.add(outputs)
        return self._first_wrong(transcript) is not None


def _finite(value: float | None) -> float | None:
    return float(f"{value:.4g}") if value is not None and math.isfinite(value) else None
