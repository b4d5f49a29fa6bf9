"""RNN, GRU and LSTM. onnx.reference ignores their sequence lengths, clip and activations."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import scipy

from trtconform.ops.operands import longest_axis
from trtconform.ops.registry import register

_Activation = Callable[[np.ndarray], np.ndarray]
_States = list[np.ndarray]
"""The hidden state, and of an LSTM the cell too."""
_Step = Callable[..., _States]

_ACTIVATIONS: dict[str, tuple[Callable[..., np.ndarray], tuple[float, ...]]] = {
    "relu": (lambda x: np.maximum(x, 0), ()),
    "tanh": (np.tanh, ()),
    "sigmoid": (lambda x: scipy.special.expit(x), ()),
    "softsign": (lambda x: x / (1 + np.abs(x)), ()),
    "softplus": (lambda x: np.logaddexp(x, 0), ()),
    "leakyrelu": (lambda alpha, x: np.where(x < 0, alpha * x, x), (0.01,)),
    "thresholdedrelu": (lambda alpha, x: np.where(x > alpha, x, 0), (1.0,)),
    "elu": (lambda alpha, x: np.where(x < 0, alpha * np.expm1(np.minimum(x, 0)), x), (1.0,)),
    "affine": (lambda alpha, beta, x: alpha * x + beta, (1.0, 0.0)),
    "scaledtanh": (lambda alpha, beta, x: alpha * np.tanh(beta * x), (1.0, 1.0)),
    "hardsigmoid": (lambda alpha, beta, x: np.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
}
"""Each with the defaults of its alpha and beta, if it takes them."""


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float], clip: float | None
) -> Iterator[_Activation]:
    """An alpha or a beta goes to the next function that takes one."""
    given = iter(alphas), iter(betas)
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise ValueError(f"ONNX has no activation {name!r}")
        function, defaults = _ACTIVATIONS[name.lower()]
        bound = functools.partial(function, *map(next, given, np.array(defaults, np.float32).tolist()))
        yield bound if clip is None else functools.partial(_clipped, bound, clip)


def _clipped(function: _Activation, limit: float, x: np.ndarray) -> np.ndarray:
    return function(np.clip(x, -limit, limit))


def _rnn_step(
    x: np.ndarray, states: _States, weights: np.ndarray, bias: np.ndarray, functions: Sequence[_Activation], **_: Any
) -> _States:
    return [functions[0](x + states[0] @ weights.T + bias)]


def _gru_step(
    x: np.ndarray,
    states: _States,
    weights: np.ndarray,
    bias: np.ndarray,
    functions: Sequence[_Activation],
    linear_before_reset: int = 0,
    **_: Any,
) -> _States:
    (hidden,), (gate, squash) = states, functions
    gates = 2 * hidden.shape[1]
    update, reset = np.split(gate(x[:, :gates] + hidden @ weights[:gates].T + bias[:gates]), 2, 1)
    if linear_before_reset:
        recalled = reset * (hidden @ weights[gates:].T + bias[gates:])
    else:
        recalled = (reset * hidden) @ weights[gates:].T + bias[gates:]
    return [(1 - update) * squash(x[:, gates:] + recalled) + update * hidden]


def _lstm_step(
    x: np.ndarray,
    states: _States,
    weights: np.ndarray,
    bias: np.ndarray,
    functions: Sequence[_Activation],
    peepholes: np.ndarray | None = None,
    input_forget: int = 0,
    **_: Any,
) -> _States:
    """`clip` holds for the input of the last activation too, as in TensorRT and unlike in ONNX Runtime."""
    (hidden, cell), (gate, squash, squash_cell) = states, functions
    to_input, to_output, to_forget, to_cell = np.split(x + hidden @ weights.T + bias, 4, 1)
    input_peephole, output_peephole, forget_peephole = (0, 0, 0) if peepholes is None else np.split(peepholes, 3)
    let_in = gate(to_input + input_peephole * cell)
    kept = 1 - let_in if input_forget else gate(to_forget + forget_peephole * cell)
    cell = kept * cell + let_in * squash(to_cell)
    return [gate(to_output + output_peephole * cell) * squash_cell(cell), cell]


def _recurrent(
    step: _Step,
    usual_activations: Sequence[str],
    x: np.ndarray,
    input_weights: np.ndarray,
    state_weights: np.ndarray,
    bias: np.ndarray | None = None,
    lengths: np.ndarray | None = None,
    hidden: np.ndarray | None = None,
    cell: np.ndarray | None = None,
    peepholes: np.ndarray | None = None,
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    layout: int = 0,
    **attributes: Any,
) -> list[np.ndarray]:
    """Past the end of its sequence, a row gives zeros and keeps its states."""
    ways, gates, width = state_weights.shape
    if ways != 1 + (direction == "bidirectional"):
        raise ValueError(f"weights of shape {state_weights.shape} do not fit the direction {direction!r}")
    if layout:
        x = x.swapaxes(0, 1)
    steps, batch, _ = x.shape
    lengths = np.full(batch, steps) if lengths is None else lengths
    if lengths.shape != (batch,) or (lengths < 0).any() or (lengths > steps).any():
        raise ValueError(f"the sequence lengths {lengths} do not fit a batch of {batch} with {steps} steps")
    bias = np.zeros((ways, 2 * gates), x.dtype) if bias is None else bias
    functions = list(_activations(activations or [*usual_activations] * ways, activation_alpha, activation_beta, clip))
    states = np.zeros((2 if step is _lstm_step else 1, ways, batch, width), x.dtype)
    for state, initial in zip(states, (hidden, cell), strict=False):
        if initial is not None:
            state[...] = initial.swapaxes(0, 1) if layout else initial
    sequence = np.zeros((steps, ways, batch, width), x.dtype)
    for way in range(ways):
        projected = x @ input_weights[way].T + bias[way, :gates]
        own = functions[way * len(usual_activations) :][: len(usual_activations)]
        attributes["peepholes"] = None if peepholes is None else peepholes[way]
        for time in range(steps)[:: -1 if way or direction == "reverse" else 1]:
            rows = np.flatnonzero(time < lengths)
            before = list(states[:, way, rows])
            after = step(projected[time, rows], before, state_weights[way], bias[way, gates:], own, **attributes)
            states[:, way, rows] = after
            sequence[time, way, rows] = after[0]
    return [sequence.transpose(2, 0, 1, 3), *states.swapaxes(1, 2)] if layout else [sequence, *states]


def _is_wrong_in_runtime(node: ir.Node) -> bool:
    """ONNX Runtime refuses the batch first, and does not clip an LSTM's cell."""
    return bool(node.attributes.get_int("layout")) or (node.op_type == "LSTM" and "clip" in node.attributes)


_layer = functools.partial(
    register, recurrent=True, tensor_cores=True, indices=(4,), terms=longest_axis, wrong_in_runtime=_is_wrong_in_runtime
)
_layer("RNN", kernel=functools.partial(_recurrent, _rnn_step, ["Tanh"]))
_layer("GRU", kernel=functools.partial(_recurrent, _gru_step, ["Sigmoid", "Tanh"]))
_layer(
    "LSTM",
    kernel=functools.partial(_recurrent, _lstm_step, ["Sigmoid", "Tanh", "Tanh"]),
)
