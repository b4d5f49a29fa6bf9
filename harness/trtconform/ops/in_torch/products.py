"""Products, convolutions and pools in torch."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trtconform.ops.families.convolution import padding
from trtconform.ops.in_torch.transfer import integers

_TERMS_IN_SEQUENCE = 256
"""ONNX Runtime sums float32 products in runs of this length. The expected rounding error is the same everywhere."""
_SPLIT_BY_CUBLAS_BELOW = 1 << 21
"""Results. For fewer, cuBLAS has threads to spare, and shares each sum among them."""


def matmul(a: Tensor, b: Tensor) -> Tensor:
    terms = a.shape[-1]
    if a.dtype != torch.float32 or terms <= _TERMS_IN_SEQUENCE or b.ndim < 2 or b.shape[-2] != terms:
        return a @ b
    if a.numel() // terms * b.shape[-1] < _SPLIT_BY_CUBLAS_BELOW:
        return a @ b
    runs = zip(a.split(_TERMS_IN_SEQUENCE, -1), b.split(_TERMS_IN_SEQUENCE, -2), strict=True)
    return functools.reduce(Tensor.add_, (left @ right for left, right in runs))


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if a.ndim != 2 or b.ndim != 2:
        raise ValueError
    product = matmul(a.T if transA else a, b.T if transB else b) * alpha
    return product if c is None or not beta else product.add_(c, alpha=beta)


def einsum(*operands: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *operands)


def _padded(x: Tensor, kernel: Sequence[int], fill: float, attributes: Mapping[str, Any]) -> Tensor:
    before, after = padding(tuple(x.shape[2:]), kernel, **attributes)
    return functional.pad(x, integers(np.stack([before, after], 1)[::-1]), value=fill)


def conv(x: Tensor, weights: Tensor, bias: Tensor | None = None, *, group: int = 1, **attributes: Any) -> Tensor:
    """As matrix products: cuDNN may round to TF32, or take a less exact way such as Winograd's."""
    rank = x.ndim - 2
    kernel = weights.shape[2:]
    if x.shape[1] != weights.shape[1] * group or len(kernel) != rank:
        raise ValueError
    windows = _windows(_padded(x, kernel, 0.0, attributes), kernel, attributes)
    places = windows.shape[2 : 2 + rank]
    windows = windows.movedim(tuple(range(2, 2 + rank)), tuple(range(-rank, 0)))
    filters = weights.reshape(group, len(weights) // group, -1)
    images = [matmul(filters, image.reshape(group, filters.shape[-1], -1)) for image in windows]
    result = torch.stack(images).reshape(len(x), len(weights), *places)
    return result if bias is None else result + bias.reshape(-1, *[1] * rank)


def _windows(x: Tensor, kernel: Sequence[int], attributes: Mapping[str, Any]) -> Tensor:
    """A view by image, channel, place and position in the kernel."""
    strides = attributes.get("strides") or [1] * len(kernel)
    dilations = attributes.get("dilations") or [1] * len(kernel)
    for axis, (size, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=True)):
        x = x.unfold(2 + axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return x


def conv_transpose(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (1, 1),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (0, 0),
    pads: Sequence[int] = (0, 0, 0, 0),
    strides: Sequence[int] = (1, 1),
) -> Tensor:
    if x.ndim != 4 or auto_pad != "NOTSET":
        raise NotImplementedError
    filters = weights.reshape(group, len(weights) // group, -1).mT
    columns = matmul(filters, x.reshape(len(x), group, filters.shape[-1], -1)).flatten(1, 2)
    kernel = tuple(weights.shape[2:])
    sizes = (np.array(x.shape[2:]) - 1) * strides + (np.array(kernel) - 1) * dilations + 1
    whole = functional.fold(columns, integers(sizes), kernel, tuple(dilations), 0, tuple(strides))
    result = functional.pad(whole, [-pads[1], output_padding[1] - pads[3], -pads[0], output_padding[0] - pads[2]])
    return result if bias is None else result + bias[:, None, None]


def max_pool(x: Tensor, *, kernel_shape: Sequence[int], ceil_mode: int = 0, **attributes: Any) -> Tensor:
    if ceil_mode:
        raise NotImplementedError
    windows = _windows(_padded(x, kernel_shape, -math.inf, attributes), kernel_shape, attributes)
    return windows.amax(tuple(range(x.ndim, windows.ndim)))


def average_pool(
    x: Tensor, *, kernel_shape: Sequence[int], ceil_mode: int = 0, count_include_pad: int = 0, **attributes: Any
) -> Tensor:
    if ceil_mode:
        raise NotImplementedError

    def sums(values: Tensor, fill: float) -> Tensor:
        windows = _windows(_padded(values, kernel_shape, fill, attributes), kernel_shape, attributes)
        return windows.sum(tuple(range(x.ndim, windows.ndim)))

    return sums(x, 0.0) / sums(torch.ones_like(x[:1, :1]), count_include_pad)
