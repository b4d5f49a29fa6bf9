"""The registry of operators: ``ops.of(node)`` gives all that is known of one. `families` has the entries."""

from trtconform.ops import families as families
from trtconform.ops.registry import REGISTRY, OpInfo, named, of

__all__ = ["REGISTRY", "OpInfo", "named", "of"]
