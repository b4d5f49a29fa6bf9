"""A plan that was built elsewhere."""

from dataclasses import dataclass
from pathlib import Path

from trtconform._util.files import open_error
from trtconform._util.tensors import dtype_named
from trtconform.backends import sessions
from trtconform.backends.base import GIVEN_PLAN, Plan
from trtconform.errors import InputError
from trtconform.graph.signature import ShapeRange, Signature, TensorSpec
from trtconform.model.precision import Precision
from trtconform.target import inspector, plan_files


@dataclass(frozen=True)
class GivenPlan:
    """A plan, with what TensorRT says of it."""

    plan: Plan
    signature: Signature
    """The types and profiles that it was built for."""
    precision: Precision | None
    """The lowest that its inspector, or else its inputs and outputs, show. None for fp32."""
    is_inspected: bool
    """False if the inspector has failed, as it may under another setting of TF32 than the build's."""
    names: dict[str, str]
    """By the model's name of each input and output, the plan's."""


def open_plan(path: Path, model: Signature | None = None) -> GivenPlan:
    """This needs a GPU. Given its `model`, the inputs and outputs get that one's names."""
    if problem := open_error(path):
        raise InputError(problem)
    _, data = plan_files.split(path.read_bytes())
    described = sessions.session().describe(data, str(path))
    sides = {}
    names: dict[str, str] = {}
    for side in ("inputs", "outputs"):
        ports = described[side]
        pairs = plan_files.paired(side[:-1], list(getattr(model, side) if model else ports), list(ports))
        sides[side] = {ours: _spec(*ports[theirs]) for ours, theirs in pairs.items()}
        names = pairs | names  # a tensor that is both has the input's name in the profiles
    profiles = [
        {ours: ShapeRange(*profile[theirs]) for ours, theirs in names.items() if theirs in profile}
        for profile in described["profiles"]
    ]
    kinds = [kind for side in ("inputs", "outputs") for kind, _ in described[side].values()]
    return GivenPlan(
        Plan(data, GIVEN_PLAN, may_be_stripped=described["may_be_stripped"]),
        Signature(sides["inputs"], sides["outputs"], profiles),
        precision_shown(described["layers"], kinds),
        described["layers"] != "{}",
        names,
    )


def precision_shown(layers: str, kinds: list[str]) -> Precision | None:
    """The lowest precision in an inspector's JSON, or else the half type among these names of types."""
    if lowest := inspector.lowest_precision(inspector.read_layers(layers)):
        return Precision(lowest)
    return next((half for half in (Precision.FP16, Precision.BF16) if half.dtype.name in kinds), None)


def renaming_notes(case: str, names: dict[str, str]) -> list[str]:
    """A line for each input or output that the plan names otherwise than its model."""
    renamed = {ours: theirs for ours, theirs in names.items() if ours != theirs}
    return [
        f"{case}: the plan's {theirs!r} is taken to be the model's {ours!r}, by their order"
        for ours, theirs in renamed.items()
    ]


def _spec(kind: str, shape: list[int]) -> TensorSpec:
    return TensorSpec(dtype_named(kind), tuple(None if size < 0 else size for size in shape))
