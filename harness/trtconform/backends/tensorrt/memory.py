"""Saying how much GPU memory there was when it ran out."""

import re
import sys

from trtconform.backends.tensorrt.log import LOG

_OUT_OF_MEMORY = re.compile(r"out ?of ?memory|insufficient (device )?memory|could not be allocated", re.IGNORECASE)


def explain(problem: str) -> str:
    """`problem` with TensorRT's log and, if memory ran out, the GPU's free and total memory."""
    text = LOG.explain(problem)
    if not (_OUT_OF_MEMORY.search(text) and "torch" in sys.modules):
        return text
    import torch  # waits for a thread that is still importing it

    if not torch.cuda.is_available():
        return text
    free, total = (size / 2**30 for size in torch.cuda.mem_get_info())
    return LOG.explain(
        f"{problem} The GPU is out of memory: {free:.1f} GiB free of {total:.1f} GiB. Use smaller shapes, a lower "
        "precision or a lower workspace limit."
    )
