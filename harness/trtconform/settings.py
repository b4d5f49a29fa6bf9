"""What a case may ask of TensorRT's builder."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class BuilderSettings:
    """None leaves a setting as TensorRT has it."""

    workspace: int | None = None
    """In bytes."""
    optimization_level: int | None = None
    max_aux_streams: int | None = None
    flags: tuple[str, ...] = ()
    """Names of ``trt.BuilderFlag``."""
