"""A language model's shape ranges, from its token budget."""

import itertools
from dataclasses import dataclass

WARN_ABOVE = 16_384
_PROFILE_BORDERS = (64, 256, 1024, 4096)
OF_DECODERS = ("prefill", "one-token", "padded")
"""The samples that a sweep has only where a cache grows."""
Range = tuple[int, int, int]


@dataclass(frozen=True, kw_only=True)
class TokenBudget:
    """The ``[tokens]`` table of a case file."""

    max_batch: int
    max_sequence: int
    max_input: int | None = None
    """The longest input; by default `max_sequence`."""
    beam_width: int = 1
    packed: bool = False
    """Whether the sequences lie end to end along one axis, without padding."""
    max_tokens: int | None = None
    opt_tokens: int | None = None
    fused_context_attention: bool = True
    tokens_per_block: int = 64
    several_profiles: bool = False

    def limits(self) -> tuple[int | None, int | None, list[str]]:
        """The most tokens, the optimal number, and a warning for each correction."""
        if not self.packed:
            if self.max_tokens is None and self.opt_tokens is None:
                return None, None, []
            return None, None, ["max_tokens and opt_tokens are ignored, because the inputs are padded"]
        whole = self.max_batch * self.max_sequence
        longest = self.max_input or self.max_sequence
        warnings = []

        def correct(name: str, old: int | None, new: int, reason: str) -> int:
            if old != new:
                was = "not given" if old is None else f"{old:,}"
                warnings.append(f"{name} is {was}; using {new:,}, {reason}")
            return new

        most = correct("max_tokens", self.max_tokens, min(self.max_tokens or whole, whole), "max_batch × max_sequence")
        if self.fused_context_attention:
            most = correct("max_tokens", most, max(most, self.tokens_per_block), "one block of tokens")
        else:
            most = correct("max_tokens", most, max(most, longest), "the longest input, as attention is not fused")
        best = self.opt_tokens
        if best is None and not self.several_profiles:
            usual = min(self.max_batch * self.beam_width, most)
            best = correct("opt_tokens", best, usual, "the lesser of max_batch × beam_width and max_tokens")
        if best is not None:
            best = correct("opt_tokens", best, min(best, most), "which is max_tokens")
        if most > WARN_ABOVE:
            warnings.append(f"max_tokens is {most:,}. More than {WARN_ABOVE:,} takes much memory, and seldom helps")
        return most, best, warnings

    def ranges(self) -> tuple[Range, list[Range]]:
        """That of the batch, and for each profile that of the tokens or, with padding, of the sequence."""
        most, best, _ = self.limits()
        rows = self.max_batch * self.beam_width
        longest = self.max_input or self.max_sequence
        batch = (1, (rows + 1) // 2, rows)
        if most is None:
            return batch, [(1, (longest + 1) // 2, longest)]
        if not self.several_profiles:
            return batch, [(1, best or most, most)]
        borders = [1, *(border for border in _PROFILE_BORDERS if border < most), most]
        return batch, [
            (low, best if best and low <= best <= high else high, high) for low, high in itertools.pairwise(borders)
        ]
