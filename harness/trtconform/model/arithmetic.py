"""What an engine's arithmetic may do besides rounding each result to the nearest value.

Both error models take their allowances from here: the budget of an output, and the noise of a kernel.
"""

from dataclasses import dataclass
from typing import ClassVar

from trtconform.model.precision import Precision


@dataclass(frozen=True, kw_only=True)
class Arithmetic:
    """The allowances that an engine gets in its error budget. Each backend states its own.

    The defaults are those of TensorRT on a GPU, so they suit outputs whose origin is not known.

    Args:
        fp16_accumulator: An fp16 matrix product or convolution may keep its running sum in fp16.
        truncating_accumulator: An fp32 running sum may be rounded toward zero, as tensor cores do, that of a
            quantized product may have fewer bits, a Tanh may be the GPU's approximation, and a division by a half
            constant may be a product with its rounded reciprocal.

    Example:
        >>> trtconform.judge("model.onnx", inputs, torch_outputs, "fp16", arithmetic=Arithmetic.ieee())
    """

    fp16_accumulator: bool = True
    truncating_accumulator: bool = True

    TERMS_PER_INSTRUCTION: ClassVar = 16
    """Tensor cores add so many terms before they round their running sum."""
    TRUNCATION_SCATTER: ClassVar = 0.6
    """The RMS of the errors that truncation leaves besides its shrinkage, as a share of that."""
    FP32_NOISE: ClassVar = 2 * Precision.FP32.roundoff
    """The RMS error of one fp32 operation: four times a rounding's, as GPUs approximate division and functions."""
    TF32_NOISE: ClassVar = Precision.TF32.roundoff
    """The RMS error of a TF32 product, whose operands may be truncated."""

    TF32_SHRINKAGE: ClassVar = 1.45 * Precision.TF32.roundoff
    """What a TF32 product loses if both its operands are truncated: on average 0.72 roundoffs of each."""

    @classmethod
    def ieee(cls) -> "Arithmetic":
        """No allowance: sums are kept in fp32 and rounded to the nearest, as on a CPU."""
        return cls(fp16_accumulator=False, truncating_accumulator=False)

    @property
    def quantized_sum_noise(self) -> float:
        """The RMS error of the running sum of a quantized product. That of fp8 has fewer bits than fp32."""
        return 2.0**-11 if self.truncating_accumulator else 0.0

    @property
    def tanh_noise(self) -> float:
        """The absolute RMS error of the GPU's tanh and its kin, which was measured as 4.3e-6 of the value.

        The limits of a kernel are multiples of this, so it has no margin of its own.
        """
        return 2.0**-18 if self.truncating_accumulator else 0.0

    @property
    def tanh_limit(self) -> float:
        """The same error as a share of the value, with a margin. Its effect goes into an output's limits as it is."""
        return 1e-5 if self.truncating_accumulator else 0.0

    def shrinkage(self, terms: int) -> float:
        """The share of an fp32 sum that truncation may take: 0.25 roundoffs a term, where 0.15 were measured."""
        return 0.25 * Precision.FP32.roundoff * terms if self.truncating_accumulator else 0.0

    def fp16_roundings(self, terms: int) -> float:
        """How many roundings of its result an fp16 running sum is worth. On average it has half the final variance."""
        return terms / self.TERMS_PER_INSTRUCTION / 2 if self.fp16_accumulator else 0.0


TENSOR_CORES = Arithmetic()
"""As measured with TensorRT-RTX."""
