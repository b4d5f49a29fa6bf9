"""How long a graph's sums are. Honest rounding error grows with them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Summation:
    longest: int = 1
    """The terms of the longest sum of any kind."""
    longest_product: int = 0
    """The terms of the longest sum in a matrix product or convolution, which tensor cores compute."""
    product_chain: int = 0
    """The most such terms that lie on one path from the inputs to an output."""
