"""What a case runs: named inputs, the steps that take them, and outputs that were made elsewhere."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from trtconform._util import tensors

GIVEN = "given"
DECODE = "decode"
"""The kind of a step whose sample is a prompt with its continuation. A prefill and single steps follow it."""


class Sample:
    """One named set of inputs.

    Args:
        name: Its name in the reports, and its folder among the goldens.
        inputs: An array for each input of the graph, or a function that makes them when they are first needed.
        needs_golden: If false and there is no golden for these inputs, the oracle is run on the spot.

    Example:
        >>> Sample("ones", {"x": np.ones((2, 32), np.float32)})
        Sample('ones')
    """

    def __init__(
        self, name: str, inputs: tensors.Tensors | Callable[[], tensors.Tensors], *, needs_golden: bool = True
    ) -> None:
        self.name = name
        self.needs_golden = needs_golden
        self._source = inputs

    @cached_property
    def inputs(self) -> Mapping[str, np.ndarray]:
        """As NumPy arrays."""
        arrays = self._source() if callable(self._source) else self._source
        return {name: tensors.to_host(value) for name, value in arrays.items()}

    @cached_property
    def digest(self) -> str:
        """A hash of the inputs."""
        return tensors.digest(self.inputs)

    def __getstate__(self) -> dict[str, Any]:
        return {"name": self.name, "needs_golden": self.needs_golden, "_source": self.inputs}

    def __repr__(self) -> str:
        return f"Sample({self.name!r})"


class Step(NamedTuple):
    """One run of an engine. All steps of a case go through one execution context, in order.

    Args:
        sample: Its inputs.
        profile: The position of the optimization profile to run in, if that covers the inputs.
        equal_rows: If not 0, the sample has so many equal batch rows, which must give equal outputs.
        kind: ``given``, or its name in a sweep of shapes.
        tokens: In a decoder's prefill or single step, the positions that it takes.
        carried: There, by input, the output of the step before that it gets on the device. The sample lacks those.

    Example:
        >>> Case("mlp", "mlp.onnx", steps=[Step(large), Step(small), Step(large)])
    """

    sample: Sample
    profile: int = 0
    equal_rows: int = 0
    kind: str = GIVEN
    tokens: range | None = None
    carried: Mapping[str, str] | None = None


class ExtraSample(Sample):
    """A generated sample that the first release did not have. It is judged, but stored goldens must not depend on it.

    So it needs no golden, has no part in calibrating a model, and adds nodes in fp32 only if it fails without them.
    """

    def __init__(self, name: str, inputs: Callable[[], tensors.Tensors]) -> None:
        super().__init__(name, inputs, needs_golden=False)


class DatasetSample(Sample):
    """One of the few samples of a dataset that always get the full check. None is stored as a golden."""

    def __init__(self, name: str, inputs: tensors.Tensors) -> None:
        super().__init__(name, inputs, needs_golden=False)


def shaping(samples: Sequence[Sample]) -> list[Sample]:
    """The samples that a graph's scales and types are chosen on."""
    return [sample for sample in samples if not isinstance(sample, ExtraSample)] or list(samples)


class Precomputed(NamedTuple):
    """The outputs of one step, made elsewhere.

    Args:
        values: An array for each output.
        relative_error: What the format of their file has added, as printing six digits does.

    Example:
        >>> trtconform.run(Case("served", "model.onnx", [sample], outputs=[Precomputed({"y": y})]), "fp16")
    """

    values: tensors.Tensors
    relative_error: float = 0.0
