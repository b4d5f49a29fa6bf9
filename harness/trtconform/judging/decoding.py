"""Judging a decoder's prefill and single tokens, by the values of one long prefill.

A causal model gives the same logits and the same cache whether it takes its tokens at once or one at a time. So one
run of the oracle judges all tokens, and a fault in the graph's own use of its cache shows without a second model.
"""

import bisect
import dataclasses
import math
import re
from collections.abc import Iterator

from trtconform._util import tensors
from trtconform._util.tensors import Tensors
from trtconform.compare.expected import Expectation
from trtconform.compare.similarity import kl_divergence, relative_error, same_top1
from trtconform.compare.verdict import OutputVerdict
from trtconform.judging.context import Context
from trtconform.judging.kernels import KernelJudge, kernel_check
from trtconform.judging.outputs import Judged, checks_of, judge_outputs
from trtconform.judging.transcript import Transcript
from trtconform.model.checklist import LONG_PREFILL, TOKENS, Check, Subject
from trtconform.model.decoded import Decoded, DecodedStep
from trtconform.model.kernel_verdict import LayersVerdict
from trtconform.model.recording import Token
from trtconform.prepare.checklist import held_against
from trtconform.prepare.prompts import decoder_of, single_steps, with_past


class Prompt:
    """Takes the tokens of one sample in turn, and answers its items after the last.

    Raises:
        NotJudged: The oracle failed.
    """

    def __init__(self, context: Context, position: int, kernels: KernelJudge) -> None:
        whole = context.prepared.whole
        self._context = context
        self._position = position
        self._kernels = kernels
        self._sample = context.prepared.steps[position].sample
        self._decoder = decoder_of(whole)
        self._kept = self._decoder.kept(self._sample.inputs)
        self._steps = list(single_steps(self._decoder, self._sample, whole.decode))
        self._expectation = context.references.of(self._sample, whole=True)
        self._transcript = Transcript(self._decoder, self._kept, self._expectation.outputs)
        self._against = f"{held_against(whole)}'s {LONG_PREFILL}"
        self._earlier: Tensors = {}
        self._measured: list[DecodedStep] = []
        self._alone: list[Check] = []
        """The checks of tokens that are judged from their own inputs."""
        self._first_wrong_alone: int | None = None

    def add(self, token: Token) -> Iterator[Check]:
        """A token is judged from its own inputs too, if its kernels are, or the long prefill has no value for it."""
        context = self._context
        outputs = context.of_all_ranks(token.outputs)
        alone = with_past(self._steps[token.number], self._earlier).sample
        self._earlier = outputs
        self._transcript.add(outputs)
        kernels = None
        if token.debug:
            kernels = self._kernels.verdict(alone, token.debug)
            yield kernel_check(context, kernels, self._position)
        is_wrong = bool(kernels and kernels.failed)
        own = None
        if token.debug or not self._transcript.covers_every_step:
            own = context.references.of_one_run(alone)
            judged = judge_outputs(context, own, outputs, kernels=kernels)
            self._alone += checks_of(context, judged, Subject.OUTPUT, alone.name, self._position)
            is_wrong = judged.verdict.wrong
        if self._first_wrong_alone is None and is_wrong:
            self._first_wrong_alone = token.number
        self._measure(token, outputs, own)
        if len(self._measured) == len(self._steps):
            yield from self._conclude(kernels)

    def _measure(self, token: Token, outputs: Tensors, own: Expectation | None) -> None:
        name = self._decoder.logits
        span = self._steps[token.number].tokens
        assert span is not None
        actual = outputs[name]
        if own is not None and not self._transcript.is_per_token(name):
            expected = tensors.to_host(own.outputs[name].values)
        else:
            kept = self._kept[:, span]
            actual = actual[kept]
            expected = tensors.to_host(self._expectation.outputs[name].values)[:, span][kept]
        figures = DecodedStep(
            past=span.start,
            error=_finite(relative_error(actual, expected)),
            top1=float(same_top1(actual, expected).mean()),
            kl=_finite(float(kl_divergence(actual, expected).mean())),
            seconds=token.seconds,
        )
        self._measured.append(figures)

    def _conclude(self, kernels: LayersVerdict | None) -> Iterator[Check]:
        last = len(self._steps) - 1
        judged = self._until(last, kernels)
        decoded = Decoded(
            sample=self._sample.name,
            batch=len(self._kept),
            steps=tuple(self._measured),
            first_wrong_step=self._first_wrong_alone,
        )
        summary = Check.on(Subject.DECODING, TOKENS, problem=None, sample=self._sample.name, position=self._position)
        checks = list(checks_of(self._context, judged, Subject.DECODING, self._sample.name, self._position))
        if any(check.failed for check in checks) and not self._expectation.unstable:
            number, output = self._first_wrong(last, kernels)
            if self._first_wrong_alone is None or number <= self._first_wrong_alone:
                decoded = dataclasses.replace(decoded, first_wrong_step=number, first_wrong_output=output.name)
            text = f"decoding first goes wrong {self._where(number)}{self._layer(output.name)}: {output.describe()}"
            first = next((check for check in checks if check.failed and check.output == output.name), None)
            first = first or next(check for check in checks if check.failed)
            checks = [dataclasses.replace(first, message=text), *(check for check in checks if check is not first)]
        is_first = decoded.first_wrong_output is not None
        yield from [*checks, *self._alone] if is_first else [*self._alone, *checks]
        yield dataclasses.replace(summary, details=decoded)

    def _until(self, number: int, kernels: LayersVerdict | None) -> Judged:
        outputs = self._transcript.until(number)
        return judge_outputs(self._context, self._expectation, outputs, kernels=kernels, against=self._against)

    def _first_wrong(self, last: int, kernels: LayersVerdict | None) -> tuple[int, OutputVerdict]:
        """The first token up to which the outputs fail, and the first of those in the order of the layers."""

        def wrong(number: int) -> list[OutputVerdict]:
            return [output for output in self._until(number, kernels).verdict.outputs if output.wrong]

        number = bisect.bisect(range(last), False, key=lambda number: bool(wrong(number)))
        return number, min(wrong(number), key=lambda output: output.name not in self._decoder.cache.values())

    def _where(self, number: int) -> str:
        if number == 0:
            return "in the prefill"
        return f"at token {number} of {len(self._steps) - 1}, on a past of {self._measured[number].past}"

    def _layer(self, output: str) -> str:
        if output not in self._decoder.cache.values():
            return ", after the last layer's cache"
        number = re.search(r"\d+", output)
        return f", in the cache of layer {number[0]}" if number else ", in the cache"


def _finite(value: float | None) -> float | None:
    return float(f"{value:.4g}") if value is not None and math.isfinite(value) else None
