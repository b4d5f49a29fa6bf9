"""Comparing two tensors by an explicit tolerance, or exactly."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from trtconform._util import resources, tensors
from trtconform._util.tensors import Tensor
from trtconform.compare.scan import Element
from trtconform.compare.verdict import OutputVerdict
from trtconform.compare.wording import count_of, describe, unwritten_line
from trtconform.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    """A fixed rule for one output, in place of its error budget.

    An element passes when ``|actual - expected| <= atol + rtol * |expected|``. Integers and booleans stay exact.

    Args:
        rtol: The error allowed, as a share of the expected value.
        atol: The error allowed besides, in the output's own units.

    Example:
        >>> trtconform.judge("model.onnx", inputs, outputs, tolerances={"logits": Tolerance(rtol=1e-2, atol=1e-3)})
    """

    rtol: float = 0.0
    atol: float = 0.0

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if not isinstance(value, int | float | np.floating) or not 0 <= value < math.inf:
                raise InputError(f"{name} is {value!r}. Give a finite number that is 0 or more.")


@dataclass(frozen=True)
class _Tally:
    wrong: int = 0
    usage: float = 0.0
    worst: int = 0


def compare(name: str, actual: Tensor, expected: Tensor, tolerance: Tolerance) -> OutputVerdict:
    """Shapes must be equal. Two tensors of integers or booleans must be exactly equal, whatever the tolerance."""
    shape = tuple(expected.shape)
    if tuple(actual.shape) != shape:
        return OutputVerdict(name, (f"has shape {tuple(actual.shape)}, expected {shape}",), misshapen=True)
    exact = not any(tensors.is_float(tensors.dtype_of(tensor)) for tensor in (actual, expected))
    if tensors.is_torch(actual) or (actual.flags.c_contiguous and expected.flags.c_contiguous) or actual.ndim < 2:
        actual = actual.reshape(-1)
        expected = expected.reshape(-1)
    stride = math.prod(actual.shape[1:])

    def tally(part: slice) -> _Tally:
        got = actual[part].reshape(-1)
        wanted = expected[part].reshape(-1)
        found = _unequal(got, wanted) if exact else _outside(got, wanted, tolerance)
        return _Tally(found.wrong, found.usage, found.worst + part.start * stride)

    parts = list(tensors.chunks(actual)) if math.prod(shape) else []
    if len(parts) < 8 or tensors.is_torch(actual):
        tallies = [tally(part) for part in parts]
    else:
        with ThreadPoolExecutor(min(8, resources.threads())) as pool:
            tallies = list(pool.map(tally, parts))
    wrong = sum(found.wrong for found in tallies)
    top = max(tallies, key=lambda found: found.usage, default=_Tally())
    if not wrong:
        return OutputVerdict(name, usage={"tolerance": top.usage})

    row, offset = divmod(top.worst, stride)
    got, wanted = (tensors.to_host(side[row : row + 1]).reshape(-1)[offset].item() for side in (actual, expected))
    share = count_of(wrong, math.prod(shape))
    headline = (
        f"must be exact, but differs in {share}"
        if exact
        else f"is outside rtol={tolerance.rtol:g}, atol={tolerance.atol:g} in {share}"
    )
    excess = f", {top.usage:.3g}× the tolerance" if math.isfinite(top.usage) else ""
    lines = [headline, f"{'first' if exact else 'worst'}: {describe(Element(top.worst, got, wanted), shape)}{excess}"]
    return OutputVerdict(name, (*lines, *unwritten_line(actual)), {"tolerance": top.usage})


def _unequal(actual: Tensor, expected: Tensor) -> _Tally:
    got = tensors.to_host(actual)
    wanted = tensors.to_host(expected)
    differs = (got.view(np.uint8) if got.dtype == bool else got) != wanted  # an unwritten byte is not True
    count = int(np.count_nonzero(differs))
    return _Tally(count, math.inf, int(differs.argmax())) if count else _Tally()


def _outside(actual: Tensor, expected: Tensor, tolerance: Tolerance) -> _Tally:
    xp = tensors.namespace(actual)
    got = tensors.wide(actual)
    wanted = tensors.wide(expected, got)
    with np.errstate(all="ignore"):
        limit = abs(wanted)
        limit *= tolerance.rtol
        limit += tolerance.atol
        usage = abs(got - wanted)
        usage /= limit
        worst = int(usage.argmax())
        if math.isnan(float(usage[worst])):  # argmax finds a NaN first
            same = (got == wanted) | (xp.isnan(got) & xp.isnan(wanted))
            usage = xp.where(same, 0.0, xp.where(xp.isnan(usage), math.inf, usage))
            worst = int(usage.argmax())
    top = float(usage[worst])
    return _Tally(int(xp.count_nonzero(usage > 1)) if top > 1 else 0, top, worst)
