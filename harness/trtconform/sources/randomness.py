"""Models with random nodes, which can be judged only on inputs for which the draws do not matter."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtconform import ops
from trtconform.backends.base import Engine
from trtconform.errors import InputError
from trtconform.graph import walk
from trtconform.model.samples import Step

_RUNS = 4


def random_nodes(model: ir.Model) -> list[ir.Node]:
    """Those whose results differ from run to run."""
    return [node for node in walk.all_nodes(model.graph) if ops.of(node).is_random(node)]


def require_no_effect(model: ir.Model, engine: Engine, steps: Sequence[Step]) -> None:
    """Refuse a model whose outputs change with what its random nodes draw. `engine` draws anew in each run."""
    nodes = random_nodes(model)
    for step in steps if nodes else ():
        first = engine.run(step.sample.inputs)
        for _ in range(_RUNS - 1):
            for name, output in engine.run(step.sample.inputs).items():
                if not np.array_equal(output, first[name], equal_nan=True):
                    raise InputError(
                        f"node {walk.label(nodes[0])!r} is random, so output {name!r} changes from run to run on the "
                        f"sample {step.sample.name!r}, and cannot be judged. Give inputs that turn the noise off, or "
                        "make the node's result an input."
                    )
