"""The answer to "what did quantizing cost?"."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from trtconform._util.percent import by_part, percent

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
    hidden: float | None = None
    """The relative error of the values that large ones hide, such as a mask's fill or a large column, if it is more."""
    parts: Mapping[str, float] | None = field(default=None, hash=False)
    """If those are slices along an axis, as scores beside boxes are: the relative error of each kind, by its index."""

    @property
    def worst(self) -> float:
        """The figure that the limit holds for. For integers it is the share that differ."""
        if self.error is None:
            return 0.0 if self.top1 is None else 1 - self.top1
        return max(self.error, self.hidden or 0.0)

    def describe_loss(self) -> str:
        """`worst` in words."""
        if self.error is None:
            return f"{percent(self.worst)} of the values of output {self.output!r} differ from the float model's"
        apart = " apart from its largest values" if self.worst > self.error else ""
        return f"output {self.output!r} is {percent(self.worst)} off the float model's{apart}{self._by_part()}"

    def _by_part(self) -> str:
        return f" ({by_part(self.parts)})" if self.parts else ""

    def __str__(self) -> str:
        figures = (
            ("relative error {:.3g}", self.error),
            ("{:.3g} apart from its largest values", self.hidden),
            ("cosine {:.4f}", self.cosine),
            ("top-1 agreement {:.1%}", self.top1),
            ("KL divergence {:.3g}", self.kl),
        )
        shown = ", ".join(form.format(figure) for form, figure in figures if figure is not None)
        return f"output {self.output!r}: {shown}{self._by_part()}"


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
    """What quantizing cost: the quantized graph in float64, or a calibrated engine, against the float model.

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
        """The largest relative error of an output or, for one of integers, the share of its values that differ."""
        return max((output.worst for output in self.outputs), default=0.0)

    @property
    def worst(self) -> OutputLoss:
        """The output that loses most."""
        return max(self.outputs, key=lambda output: output.worst)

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
            return [None if plain.get(key) is None else float(plain[key]) for key in keys]

        keys = ("error", "cosine", "top1", "kl", "hidden")
        outputs = (OutputLoss(own["output"], *[*figures(own, *keys), own.get("parts")]) for own in entry["outputs"])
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
