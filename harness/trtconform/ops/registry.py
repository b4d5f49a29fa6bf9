"""What can be known of an operator. An operator that is not registered has the defaults, which are right for any."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

if TYPE_CHECKING:
    from trtconform.ops.axes import Labels, Shapes
    from trtconform.ops.noise import Approximation, Call
    from trtconform.ops.operands import Operands

EVERY = range(1 << 31)
"""All inputs, or all opsets."""
RUNTIME_DOMAIN = "com.microsoft"
"""The domain of ONNX Runtime's own operators."""


@dataclass(frozen=True, kw_only=True, slots=True)
class OpInfo:
    """All that is known of one operator. Inputs go by their positions."""

    # What it reads.
    measures: bool = False
    """Its result is the shape or the size of its input."""
    ignores_values: bool = False
    """Its results depend on no values but sizes, so they are exact."""
    indices: Container[int] = ()
    """The inputs that are indices, sizes or counts, for which no values can be made up."""
    indexes_axis: bool = False
    """Its second input indexes the first along the attribute ``axis``."""
    tables: tuple[tuple[int, int], ...] = ()
    """For an operator that looks rows up: each input of indices, with the input that is its table."""
    size_input: int | None = None
    """The input that gives only the shape of the result."""
    needs_positive: bool = False
    needs_fraction: bool = False
    """This and the last say which inputs to make up for it."""

    # How it moves values.
    moves: Container[int] = ()
    """It computes nothing, and only moves the values of these inputs. It may fill the rest with a constant."""
    copies: bool = False
    """Made-up inputs are traced through it. They are part of the golden format, so no operator gets or loses this."""
    rearranges: bool = False
    """Its result has each value of the first input once."""
    reshapes: bool = False
    """It also keeps their order."""
    expands: bool = False
    """Its result is its first input, broadcast."""
    grows: bool = False
    """Small inputs may give a result of any size."""
    makes_data: bool = False
    """Its result is data, and is retyped, even where it comes from shapes alone."""

    # What it computes.
    pointwise: bool = False
    """Each element of the result needs only that element of each input, after broadcasting."""
    activation: bool = False
    casts: bool = False
    exact: bool = False
    """It rounds nothing in arithmetic on indices. Nor does one that `copies`."""
    plain_arithmetic: bool = False
    """Models work out indices with it in floats, and it rounds them."""
    monotone: bool = False
    """It rounds nothing, and a larger first input never gives a smaller result."""
    proportional: bool = False
    """A gain in an input is the same gain, or its reciprocal, in the result."""
    couples: bool = False
    """It can give a whole row the error of one number."""
    interpolates: bool = False
    """It works out positions or angles in fp32."""
    positions: Container[int] = ()
    """The inputs that say where to sample the first."""
    periodic: bool = False
    """The error of its result is that of its input, however large that input is."""
    folded: bool = False
    """Builders fold its constants into the weights of the product before it."""
    probabilities: bool = False
    """Its results lie between 0 and 1, and those near 0 count for little."""
    product: bool = False
    """It sums products of its first two inputs."""
    linear_layer: bool = False
    """A product that takes weights second and may take a bias third. Such products are quantized."""
    tensor_cores: bool = False
    """It is a product or has some inside."""
    recurrent: bool = False
    scales: bool = False
    """It quantizes or dequantizes by the scales in its second input."""
    quantizes: bool = False
    reads_quantized: bool = False

    # What it decides.
    compares: bool = False
    jumps: bool = False
    """Its result jumps at some values of its input. That of a Cast does so only if it is no float."""
    to_whole: bool = False
    """It jumps at or between all whole numbers."""
    counts: bool = False
    """It turns floats into the size of its result."""
    ranks: bool = False
    selects: bool = False
    """The shape of its result depends on the values of the data."""
    lists: bool = False
    """It selects by a decision that near ties can change."""

    # What else it is.
    control_flow: bool = False
    containers: bool = False
    """It takes or makes a sequence or an optional."""
    makes_sequence: bool = False
    is_random: Callable[[ir.Node], bool] = lambda node: False
    type_attribute: str = ""
    """Its result is fp32 unless this attribute says otherwise."""
    typed_as: tuple[int, ...] = ()
    """For an operator that ONNX does not define: by result, the input whose type it has, if not the first."""
    shape_of_input: bool = False
    """Its result has the type and shape of its first input, which ONNX does not infer."""

    # Its kernels on the host. Those in torch are in `in_torch`.
    kernel: Callable[..., Sequence[Any] | None] | None = None
    """For where ONNX Runtime and onnx.reference are wrong, inexact or far too slow in float64.

    It takes ONNX's inputs in NumPy, and the attributes as keywords. None as its result leaves the node to them.
    """
    kernel_opsets: Container[int] = EVERY
    wrong_in_runtime: Callable[[ir.Node], bool] = lambda node: False
    """Whether a run in float32 needs `kernel` too."""
    shortcut: Callable[[Operands], Sequence[Any] | None] | None = None
    """A quicker way than a session, in any type. None as its result says that there is none for these inputs."""
    takes_any_array: bool = False
    """Its shortcut takes a tensor wherever that is, and one without values too."""
    inexact_in_runtime: bool = False
    """ONNX Runtime's float64 kernel is only as exact as float32."""
    float32_inside: bool = False
    """Every kernel is. The oracle's description says so."""

    # Its rules.
    terms: Callable[[Operands], int] | None = None
    """How many terms it adds up for one result. Rounding error grows with that."""
    channels: Callable[[Operands], int] | None = None
    """How many of those terms lie side by side. A kernel rounds its running sum at least once for each such group."""
    noise: Callable[[Call], Any] | None = None
    """The noise of its one result. Without a rule, or where that gives NotImplemented, the noise is sampled."""
    perturbed: Sequence[int] = ()
    """The inputs whose errors go through its products. The repeats of the rounded run move them."""
    approximation: Callable[[ir.Node, ir.DataType], Approximation | None] | None = None
    """The error that common kernels have besides rounding, which those repeats add."""
    axes: Callable[[ir.Node, Shapes], Labels] | None = None
    """Which axes of its inputs and results run together. It can be sharded along those."""
    rows: Callable[[Operands], tuple[int, ...] | None] | None = None
    """The shape of its result, if each row of that needs only the same row of the inputs. It then runs in blocks."""


UNKNOWN_OPERATOR = OpInfo()
REGISTRY: dict[tuple[str, str], OpInfo] = {}
"""By domain and name."""


def register(names: str, *, domain: str = "", **facts: Any) -> None:
    """Enter operators, whose names are separated by spaces. `facts` are the fields of `OpInfo`."""
    for name in names.split():
        if (domain, name) in REGISTRY:
            raise ValueError(f"{name} is registered twice. Say all that is known of it in one place.")
        REGISTRY[domain, name] = OpInfo(**facts)


def of(node: ir.Node | None) -> OpInfo:
    """What is known of a node's operator. None, the producer of an input or a weight, has no traits."""
    return UNKNOWN_OPERATOR if node is None else named(node.op_type, node.domain)


def named(name: str, domain: str = "") -> OpInfo:
    """What is known of an operator."""
    return REGISTRY.get((domain, name), UNKNOWN_OPERATOR)
