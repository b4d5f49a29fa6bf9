"""Each module registers a family of operators, beside their rules."""

from trtconform.ops.families import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    control,
    convolution,
    decisions,
    movement,
    normalization,
    pooling,
    products,
    quantization,
    recurrent,
    reductions,
    resize,
    sources,
)
