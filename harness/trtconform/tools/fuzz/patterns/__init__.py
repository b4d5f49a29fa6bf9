"""The patterns that graphs are made of. Each takes the tensor so far, or None, and returns the next.

No float pattern has a jump in its result, as Floor or ArgMax would: a near tie could then fall either way.
"""

from trtconform.tools.fuzz.patterns import attention, blocks, control, images, movement, norms, products, quantized
from trtconform.tools.fuzz.patterns.base import Pattern

PATTERNS: dict[str, Pattern] = {
    pattern.__name__: pattern
    for pattern in (
        attention.attention,
        attention.rotary,
        norms.normalization,
        norms.softmax,
        norms.reduction,
        products.products,
        products.pointwise,
        products.siblings,
        images.convolution,
        images.pooling,
        images.resize,
        movement.layout,
        movement.indexing,
        movement.empty,
        control.control,
        control.collective,
        blocks.block,
    )
}
QUANTIZED_PATTERNS: dict[str, Pattern] = {
    pattern.__name__: pattern
    for pattern in (quantized.quantized_products, quantized.quantized_convolution, quantized.quantized_attention)
}
"""These do have steps, which their error budget allows for. They are drawn only for fp8, int8 and int4."""
