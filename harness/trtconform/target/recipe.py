"""How to build a graph, as plain data. This imports no TensorRT."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Recipe:
    """All that a plan depends on, besides the graph. None leaves a setting as TensorRT has it."""

    precision: str
    name: str = ""
    weakly_typed: bool = False
    flags: Sequence[str] = ()
    """Names of ``trt.BuilderFlag``. TF32 is cleared unless it is among them."""
    profiles: Sequence[Mapping[str, Sequence[Sequence[int]]]] = ()
    """For each, by input, its smallest, optimal and largest shape."""
    values: Mapping[str, Sequence[Sequence[int]]] = field(default_factory=dict)
    """The same for the values of the inputs that may be shapes."""
    workspace: int | None = None
    optimization_level: int | None = None
    max_aux_streams: int | None = None
    tactic_sources: Sequence[str] | None = None
    """Names of ``trt.TacticSource``, each after + or -. None is TensorRT's choice, without cuDNN."""
    in_fp32: Mapping[str, bool] = field(default_factory=dict)
    """For a weakly typed network that keeps some nodes in fp32: by each node's results, whether it is one of them."""
    calibrates: bool = False
    """Whether TensorRT chooses the scales of int8: those of `calibration_cache`, or else from the samples."""
    calibration_cache: str = ""
    """The text of one."""
    collectives: Sequence[str] = ()
    has_plugins: bool = False
    debug: bool = False
    """Whether the engine hands over the tensors between its kernels."""
    debug_outputs: Mapping[str, str] = field(default_factory=dict)
    """Where TensorRT cannot do that by itself: the tensors to make outputs of, each with the inspector's format."""
