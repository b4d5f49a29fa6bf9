"""What a case may ask of TensorRT's builder."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class BuilderSettings:
    """What a case asks of TensorRT's builder. None leaves a setting as TensorRT has it.

    Args:
        workspace: The most scratch memory that a layer may use, in bytes.
        optimization_level: From 0 to 5.
        max_aux_streams: How many further CUDA streams the engine may use.
        flags: Names of ``trt.BuilderFlag``.

    Example:
        >>> Case("mlp", "mlp.onnx", samples, builder=BuilderSettings(workspace=1 << 30, optimization_level=5))
    """

    workspace: int | None = None
    optimization_level: int | None = None
    max_aux_streams: int | None = None
    flags: tuple[str, ...] = ()
