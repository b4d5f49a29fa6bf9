"""How long a graph's sums are. Rounding error grows with them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Summation:
    """The lengths of a graph's sums, in terms. A case's own `Reference` states them.

    Args:
        longest: The longest sum of any kind.
        longest_product: The longest sum in a matrix product or convolution, which tensor cores compute.
        product_chain: The most terms of such sums that lie on one path from the inputs to an output.

    Example:
        >>> Summation(longest=4096, longest_product=4096, product_chain=1024 + 4096)  # an MLP of 1,024 by 4,096
    """

    longest: int = 1
    longest_product: int = 0
    product_chain: int = 0
