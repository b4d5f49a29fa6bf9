"""Where tests/test_layers_quantized.py finds the oracle's QuantizeLinear."""

from trtconform.ops.families.quantization import quantize as quantize
