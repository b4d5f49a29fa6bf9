"""The answer to "what did quantizing cost?". No engine has a part in it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

DEFAULT_MAX_LOSS = 0.25
"""For a model that came quantized, and is held against its float model."""


@dataclass(frozen=True)
class OutputLoss:
    """How far one output of the quantized graph is from the float model's, over all samples."""

    output: str
    error: float | None
    """The RMS of the differences over the RMS of the float model's values. None for integers; infinite for NaN."""
    cosine: float | None = None
    top1: float | None = None
    """For logits, the share of the rows with the same largest one. For integers, the share that are equal."""
    kl: float | None = None
    """For logits: the mean KL divergence of a row's softmax from the float model's, in nats."""

    def __str__(self) -> str:
        figures = (
            ("relative error {:.3g}", self.error),
            ("cosine {:.4f}", self.cosine),
            ("top-1 agreement {:.1%}", self.top1),
            ("KL divergence {:.3g}", self.kl),
        )
        shown = ", ".join(form.format(figure) for form, figure in figures if figure is not None)
        return f"output {self.output!r}: {shown}"


@dataclass(frozen=True)
class LayerLoss:
    """What one quantized product loses by itself: its relative error when it is given the float model's inputs."""

    node: str
    operator: str
    module: str
    """The path of its torch module, if the exporter recorded that."""
    error: float

    def __str__(self) -> str:
        where = f" of {self.module}" if self.module else ""
        return f"node {self.node!r} ({self.operator}){where}: {self.error:.2g}"


@dataclass(frozen=True)
class Loss:
    """What quantizing cost: the quantized graph against the float model, both computed in float64.

    Attributes:
        outputs: The loss of each output.
        layers: The products that lose most, the worst first.
        limit: The relative error above which the case fails, if there is one.

    Example:
        >>> trtconform.run("model.onnx", "int8").loss.error
        0.021
    """

    outputs: tuple[OutputLoss, ...]
    layers: tuple[LayerLoss, ...] = ()
    limit: float | None = None

    @property
    def error(self) -> float:
        """The largest relative error of an output."""
        return max((output.error or 0.0 for output in self.outputs), default=0.0)

    @property
    def excessive(self) -> bool:
        """Whether `error` is above the limit."""
        return self.limit is not None and self.error > self.limit

    def as_json(self) -> dict[str, Any]:
        """Its entry in results.json, where an infinite figure is the text ``inf``."""

        def plain(figures: OutputLoss | LayerLoss) -> dict[str, Any]:
            return {key: _number(value) if isinstance(value, float) else value for key, value in vars(figures).items()}

        return {"outputs": [*map(plain, self.outputs)], "layers": [*map(plain, self.layers)], "limit": self.limit}

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> "Loss":
        """The reverse of `as_json`."""

        def figures(plain: Mapping[str, Any], *keys: str) -> list[Any]:
            return [None if plain[key] is None else float(plain[key]) for key in keys]

        outputs = (
            OutputLoss(own["output"], *figures(own, "error", "cosine", "top1", "kl")) for own in entry["outputs"]
        )
        layers = (
            LayerLoss(own["node"], own["operator"], own["module"], float(own["error"])) for own in entry["layers"]
        )
        return cls(tuple(outputs), tuple(layers), entry["limit"])

    def __str__(self) -> str:
        lines = ["what quantizing cost, against the float model:", *(f"  {output}" for output in self.outputs)]
        if self.layers:
            lines.append("  the layers that lose most, each from the float model's inputs:")
        return "\n".join([*lines, *(f"    {layer}" for layer in self.layers)])


def _number(value: float) -> float | str:
    return float(f"{value:.5g}") if math.isfinite(value) else "inf"
