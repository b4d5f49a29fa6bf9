"""Reading what TensorRT's engine inspector says of an engine's layers. This needs no TensorRT."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

_NODE = re.compile(r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f]|$)")
_STRING_OR_SPECIAL = re.compile(r'"(?:[^"\\]|\\.)*"|(?P<sign>-?)\b(?:(?P<nan>nan(?:\(\w*\))?)|inf\b)')
_PRECISIONS = {
    "int4": r"\bint4\b",
    "fp8": r"\bfp8\b",
    "int8": r"\bint8\b",
    "bf16": r"\b(bf16|bfloat16)\b",
    "fp16": r"\b(fp16|half)\b",
}
"""By precision, the lowest first: how the inspector names its type."""
NOTHING_BETWEEN = "its engine is one layer, or has no tensor of the graph between its layers"
_MOVERS = ("Reformat", "NoOp", "Constant", "shape_call")


class Port(NamedTuple):
    """A tensor that a layer reads or writes."""

    name: str
    description: str
    """Its type and format, in the inspector's words."""

    @property
    def precision(self) -> str | None:
        """None for fp32 and for integers that are not quantized values."""
        found = (name for name, words in _PRECISIONS.items() if re.search(words, self.description, re.IGNORECASE))
        return next(found, None)


class Layer(NamedTuple):
    """One layer of an engine, which is mostly one kernel."""

    name: str
    kind: str
    tactic: str
    nodes: Sequence[str]
    """The names of its ONNX nodes. TensorRT 8.5 does not give them."""
    inputs: Sequence[Port]
    outputs: Sequence[Port]

    @property
    def computes(self) -> bool:
        """False for one that only copies, or changes a format."""
        return self.kind not in _MOVERS


def parse_json(text: str, **options: Any) -> Any:
    """JSON as TensorRT and trtexec print it, with a bare nan or inf for those numbers."""

    def spelled_out(match: re.Match[str]) -> str:
        if match["sign"] is None:
            return match[0]
        return "NaN" if match["nan"] else f"{match['sign']}Infinity"

    return json.loads(_STRING_OR_SPECIAL.sub(spelled_out, text), strict=False, **options)


@functools.lru_cache(maxsize=8)
def read_layers(description: str) -> Sequence[Layer]:
    """From the inspector's JSON. Empty unless the plan was built with the detailed profiling verbosity."""
    try:
        entries = parse_json(description).get("Layers", ())
    except ValueError:  # the inspector does not escape the names
        return []
    return [_layer(entry) for entry in entries if isinstance(entry, dict)]


def _layer(entry: Mapping[str, Any]) -> Layer:
    def ports(side: str) -> list[Port]:
        return [Port(port["Name"], port.get("Format/Datatype") or _in_two_keys(port)) for port in entry.get(side, ())]

    tactic = entry.get("TacticName") or entry.get("TacticValue", "")
    nodes = _NODE.findall(entry.get("Metadata", ""))
    return Layer(entry["Name"], entry.get("LayerType", ""), tactic, nodes, ports("Inputs"), ports("Outputs"))


def _in_two_keys(port: Mapping[str, Any]) -> str:
    return f"{port.get('Format', '')} {port.get('Datatype', '')}".strip()


def lowest_precision(layers: Sequence[Layer]) -> str | None:
    """The lowest precision that a tensor of these layers has. None if they show only fp32."""
    found = {port.precision for layer in layers for port in (*layer.inputs, *layer.outputs)}
    return next((name for name in _PRECISIONS if name in found), None)


def tensors_between(layers: Sequence[Layer], among: Collection[str]) -> dict[str, str]:
    """Of these tensors of the graph, those that the engine has between its layers, each with its type and format."""
    written = (port for layer in layers if layer.kind != "Constant" for port in layer.outputs)
    return {port.name: port.description for port in written if port.name in among}


def writers(layers: Sequence[Layer]) -> dict[str, str]:
    """By tensor, the name of the layer that computes it, before any change of its format."""
    found: dict[str, str] = {}
    for layer in layers:
        source = layer.name if layer.computes else next((found.get(port.name) for port in layer.inputs), None)
        found.update({port.name: source for port in layer.outputs if source})
    return found


def only_in(layers: Sequence[Layer], others: Sequence[Layer]) -> list[str]:
    """The names of the computing `layers` that another engine of the graph lacks, or runs with another tactic."""
    shared = {(layer.name, layer.tactic) for layer in others}
    return [layer.name for layer in layers if layer.computes and (layer.name, layer.tactic) not in shared]
