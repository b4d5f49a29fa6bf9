"""What an engine's arithmetic may do besides rounding each result to the nearest value."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Arithmetic:
    """The allowances that an engine gets in its error budget. Each backend states its own.

    The defaults are those of TensorRT on a GPU, so they suit outputs whose origin is not known.

    Args:
        fp16_accumulator: An fp16 matrix product or convolution may keep its running sum in fp16.
        truncating_accumulator: An fp32 running sum may be rounded toward zero, as tensor cores do, and a Tanh in
            a graph with products may be the GPU's approximation.

    Example:
        >>> trtconform.judge("model.onnx", inputs, torch_outputs, "fp16", arithmetic=Arithmetic.ieee())
    """

    fp16_accumulator: bool = True
    truncating_accumulator: bool = True

    @classmethod
    def ieee(cls) -> "Arithmetic":
        """No allowance: sums are kept in fp32 and rounded to the nearest, as on a CPU."""
        return cls(fp16_accumulator=False, truncating_accumulator=False)


TENSOR_CORES = Arithmetic()
"""As measured with TensorRT-RTX."""
