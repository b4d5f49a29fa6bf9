"""Conv and ConvTranspose in float64, as matrix products.

onnx.reference takes minutes for a ResNet, and gets a ConvTranspose with groups wrong.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trtconform.ops.families.products import product
from trtconform.ops.operands import Operands

_BLOCK = 1 << 18
"""So many values of a Conv's unfolded input stay in the processor's cache."""
_FEWEST_PLACES = 256
"""With fewer in a block, and many filters, reading the weights would take most of the time."""


def padding(
    sizes: Sequence[int],
    kernel: Sequence[int],
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    **_: Any,
) -> tuple[np.ndarray, np.ndarray]:
    """What a convolution or a pool adds before and after each spatial axis."""
    rank = len(sizes)
    if not auto_pad.startswith("SAME"):
        before, after = np.array(pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank).reshape(2, rank)
        return before, after
    step = np.array(strides or [1] * rank)
    reach = (np.array(kernel) - 1) * (dilations or 1) + 1
    needed = np.maximum(0, (-(-np.array(sizes) // step) - 1) * step + reach - sizes)
    before = needed // 2 if auto_pad == "SAME_UPPER" else needed - needed // 2
    return before, needed - before


def conv(
    x: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    **_: Any,
) -> list[np.ndarray]:
    """ONNX's Conv, in the type of its inputs."""
    rank = x.ndim - 2
    sizes = np.array(x.shape[2:])
    step, spacing = (np.array(setting or [1] * rank) for setting in (strides, dilations))
    reach = (np.array(weights.shape[2:]) - 1) * spacing + 1
    before, after = padding(x.shape[2:], weights.shape[2:], auto_pad, dilations, pads, strides)
    places = (sizes + before + after - reach) // step + 1
    if (places < 1).any() or x.shape[1] != weights.shape[1] * group:
        raise ValueError(f"weights of shape {weights.shape} do not fit an input of shape {x.shape}")
    padded = np.pad(x, [(0, 0), (0, 0), *zip(before, after, strict=True)])
    spatial = tuple(range(2, x.ndim))
    windows = np.lib.stride_tricks.sliding_window_view(padded, tuple(reach), spatial)
    windows = windows[:, :, *(slice(None, None, each) for each in (*step, *spacing))]
    windows = windows.transpose(1, *range(x.ndim, x.ndim + rank), 0, *spatial)
    whole_kernel = [slice(None)] * (1 + rank)
    terms = math.prod(weights.shape[1:])
    filters = weights.reshape(group, len(weights) // group, terms)
    result = np.empty((len(x), len(weights), *places), x.dtype)
    fewest = min(_FEWEST_PLACES, 16 * filters.shape[1])
    for block in _blocks((len(x), *places), max(1, fewest, _BLOCK // max(1, group * terms))):
        part = result.swapaxes(0, 1)[:, *block]
        columns = np.ascontiguousarray(windows[*whole_kernel, *block]).reshape(group, terms, math.prod(part.shape[1:]))
        part[...] = (filters @ columns).reshape(part.shape)
    return [result if bias is None else result + bias.reshape(-1, *[1] * rank)]


def _blocks(shape: tuple[int, ...], most: int) -> Iterator[tuple[slice, ...]]:
    """Cover an array with blocks of at most so many elements. Each has a slice for every axis."""
    rest = math.prod(shape[1:])
    count = max(1, most // rest)
    for start in range(0, shape[0], count):
        for inner in _blocks(shape[1:], most) if rest > most else [(slice(None),) * (len(shape) - 1)]:
            yield slice(start, start + count), *inner


def conv_transpose(
    x: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    **_: Any,
) -> list[np.ndarray]:
    """ONNX's ConvTranspose, in the type of its inputs."""
    rank = x.ndim - 2
    sizes = np.array(x.shape[2:])
    step, spacing = (np.array(setting or [1] * rank) for setting in (strides, dilations))
    span = (sizes - 1) * step + 1
    whole = span + (np.array(weights.shape[2:]) - 1) * spacing + (output_padding or 0)
    if output_shape or auto_pad.startswith("SAME"):
        places = np.array(output_shape[-rank:]) if output_shape else np.minimum(sizes * step, whole)
        cut = np.maximum(0, whole - places)
        before = cut // 2 if auto_pad == "SAME_UPPER" else cut - cut // 2
    else:
        before, after = padding(x.shape[2:], weights.shape[2:], auto_pad, pads=pads)
        places = whole - before - after
    if (places < 1).any() or x.shape[1] != len(weights) or len(weights) % group:
        raise ValueError(f"weights of shape {weights.shape} do not fit an input of shape {x.shape}")
    filters = weights.reshape(group, len(weights) // group, *weights.shape[1:]).swapaxes(1, 2)
    columns = x.reshape(len(x), group, filters.shape[2], int(sizes.prod()))
    result = np.zeros((len(x), group * weights.shape[1], *np.maximum(whole, places)), x.dtype)
    for offset in np.ndindex(weights.shape[2:]):
        starts = spacing * offset
        window = result[:, :, *map(slice, starts, starts + span, step)]
        window += (np.ascontiguousarray(filters[..., *offset]) @ columns).reshape(window.shape)
    result = result[:, :, *map(slice, before, before + places)]
    return [result if bias is None else result + bias.reshape(-1, *[1] * rank)]


def _conv_terms(operands: Operands) -> int:
    return math.prod(operands.shapes[1][1:])


def _conv_transpose_channels(operands: Operands) -> int:
    return operands.shapes[1][0] // operands.attribute("group", 1)


def _conv_transpose_terms(operands: Operands) -> int:
    """With a stride, only every so many positions of the filter meet in one result."""
    kernel = operands.shapes[1][2:]
    strides, dilations = (operands.attribute(name) or [1] * len(kernel) for name in ("strides", "dilations"))
    terms = _conv_transpose_channels(operands)
    for size, stride, dilation in zip(kernel, strides, dilations, strict=True):
        terms *= math.ceil(size * math.gcd(stride, dilation) / stride)
    return terms


product("Conv", linear_layer=True, kernel=conv, terms=_conv_terms, channels=lambda operands: operands.shapes[1][1])
product("ConvTranspose", kernel=conv_transpose, terms=_conv_transpose_terms, channels=_conv_transpose_channels)
