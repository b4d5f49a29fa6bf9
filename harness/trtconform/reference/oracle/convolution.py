"""Where tests/test_models.py finds the oracle's Conv."""

from trtconform.ops.families.convolution import conv as conv
