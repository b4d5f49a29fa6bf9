"""From a case as the user wrote it to one of a graph and whole samples."""

import functools

from trtconform.case import Case
from trtconform.graph.pytorch import is_module
from trtconform.sources.decoding import has_prompts, with_decoding
from trtconform.sources.torch_module import with_export_judged


def resolved(case: Case) -> Case:
    """With its prompts continued, and its module exported. Both are done once for all precisions."""
    return _resolved(case) if has_prompts(case) or is_module(case.source) else case


@functools.lru_cache(maxsize=2)
def _resolved(case: Case) -> Case:
    return with_export_judged(with_decoding(case))
