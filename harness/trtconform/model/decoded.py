"""How a decoder fared, step by step. It goes into results.json."""

import statistics
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class DecodedStep:
    """The prefill, or one token for each sequence."""

    past: int
    """The length of the cache before it."""
    error: float | None
    """The RMS of the errors of its logits, over the RMS of the expected ones. None if it is not finite."""
    top1: float
    """The share of its tokens for which the likeliest next one is the reference's."""
    kl: float | None
    """The mean KL divergence from the reference's distribution, in nats."""
    seconds: float
    """Of its one run."""


@dataclass(frozen=True, kw_only=True)
class Decoded:
    """One prompt, or batch of prompts, and the tokens that followed."""

    sample: str
    batch: int
    steps: tuple[DecodedStep, ...]
    """Step 0 is the prefill."""
    first_wrong_step: int | None = None
    first_wrong_output: str | None = None
    """In that step. Outputs of the cache are named after their layers."""

    @property
    def top1(self) -> float:
        """Over the decoded tokens."""
        return statistics.mean(step.top1 for step in self.steps[1:])

    @property
    def kl(self) -> float:
        """Over the decoded tokens."""
        return statistics.mean(float("inf") if step.kl is None else step.kl for step in self.steps[1:])

    def __str__(self) -> str:
        return (
            f"{self.sample}: a prompt of {self.steps[1].past} tokens and {len(self.steps) - 1} more, batch "
            f"{self.batch}; top-1 agreement {self.top1:.1%}, KL divergence {self.kl:.2g}"
        )
