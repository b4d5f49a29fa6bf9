"""What a case may ask of TensorRT's builder, and of its engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from trtconform.errors import InputError


@dataclass(frozen=True, kw_only=True)
class BuilderSettings:
    """What a case asks of TensorRT's builder. None leaves a setting as TensorRT has it.

    Args:
        workspace: The most scratch memory that a layer may use, in bytes.
        optimization_level: From 0 to 5.
        max_aux_streams: How many further CUDA streams the engine may use.
        flags: Names of ``trt.BuilderFlag``.
        weakly_typed: Whether TensorRT chooses each layer's precision, as after ``trtexec --fp16``. None is True only
            for a TensorRT that has no strong typing.
        calibration_cache: For int8 with no Q/DQ nodes, the file with TensorRT's scales.
        tactic_sources: Names of ``trt.TacticSource``, each after + or -. None leaves out cuDNN.

    Example:
        >>> Case("mlp", "mlp.onnx", samples, builder=BuilderSettings(workspace=1 << 30, optimization_level=5))
    """

    workspace: int | None = None
    optimization_level: int | None = None
    max_aux_streams: int | None = None
    flags: tuple[str, ...] = ()
    weakly_typed: bool | None = None
    calibration_cache: str | None = None
    tactic_sources: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if self.calibration_cache == "":
            raise InputError("calibration_cache is empty. Give a path, or leave it out.")
        for source in self.tactic_sources or ():
            if source[:1] not in ("+", "-"):
                raise InputError(f"the tactic source {source!r} has no sign. Write +{source} or -{source}.")

    @property
    def allows_tf32(self) -> bool:
        """Whether the layers in fp32 of an engine in another precision may compute in TF32."""
        return "TF32" in map(str.upper, self.flags)


class Stage(StrEnum):
    """One thing that happens to an engine in its life, after which its answers must be the same. It equals its name.

    Example:
        >>> Case("mlp", "mlp.onnx", samples, lifecycle=[Stage.THREADS, Stage.CUDA_GRAPH])
    """

    REBUILD = "rebuild"
    TIMING_CACHE = "timing-cache"
    FRESH_PROCESS = "fresh-process"
    PROFILES = "profiles"
    THREADS = "threads"
    CUDA_GRAPH = "cuda-graph"
    WEIGHT_STREAMING = "weight-streaming"
    REFIT = "refit"

    @classmethod
    def chosen(cls, choice: bool | Sequence[str]) -> list["Stage"]:
        """All for True, none for False, or those that are named."""
        if isinstance(choice, bool):
            return list(cls) if choice else []
        names = [choice] if isinstance(choice, str) else choice
        if unknown := [name for name in names if name not in list(cls)]:
            raise InputError(f"an engine's life has no stage {unknown[0]!r}. Use any of {', '.join(cls)}.")
        return [cls(name) for name in names]
