"""TensorRT's tensor types, as NumPy's."""

import ml_dtypes
import numpy as np

from trtconform.errors import InputError

DTYPES = {
    "FLOAT": np.dtype(np.float32),
    "HALF": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "FP8": np.dtype(ml_dtypes.float8_e4m3fn),
    "FP4": np.dtype(ml_dtypes.float4_e2m1fn),
    "E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "INT4": np.dtype(ml_dtypes.int4),
    "INT8": np.dtype(np.int8),
    "UINT8": np.dtype(np.uint8),
    "INT32": np.dtype(np.int32),
    "INT64": np.dtype(np.int64),
    "BOOL": np.dtype(np.bool_),
}
"""By the name of the ``trt.DataType``."""


def type_name(dtype: np.dtype) -> str:
    """The name of a NumPy type in ``trt.DataType``."""
    if name := next((name for name, each in DTYPES.items() if each == dtype), None):
        return name
    raise InputError(f"TensorRT has no {dtype} tensors. Use one of {', '.join(map(str, DTYPES.values()))}.")
