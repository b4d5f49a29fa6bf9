"""Cases whose source is a PyTorch module."""

import inspect
from collections.abc import Mapping
from typing import Any

from trtconform._util import tensors
from trtconform._util.user_code import blamed_on
from trtconform.case import Case
from trtconform.data.functions import find_function
from trtconform.errors import InputError
from trtconform.graph.pytorch import is_module
from trtconform.graph.signature import Profile, ShapeRange
from trtconform.model.samples import GIVEN, Sample
from trtconform.prepare.conversion import exported
from trtconform.sources.spec import CaseSpec, Ranges


def from_function(spec: CaseSpec) -> Case:
    """The function returns a module and its inputs: a tensor, a tuple, a dict, or a list of such samples."""
    function = find_function(spec.model, "returns module and inputs", spec.folder)
    with blamed_on(spec.model):
        returned = function()
    if not (isinstance(returned, tuple | list) and len(returned) == 2 and is_module(returned[0])):
        raise InputError(f"{spec.model} returned a {type(returned).__name__}. Return a module and its example inputs.")
    module, examples = returned
    examples = examples if isinstance(examples, list) else [examples]
    names = [GIVEN] if len(examples) == 1 else [f"{GIVEN}-{number + 1}" for number in range(len(examples))]
    samples = [
        Sample(name, _named(module, example, spec.model), needs_golden=spec.goldens)
        for name, example in zip(names, examples, strict=True)
    ]
    profiles = [] if spec.decode else [_of_inputs(ranges) for ranges in spec.profiles]
    return exported(Case(spec.title, module, samples, profiles=profiles, decode=spec.decode))


def _named(module: Any, example: Any, source: str) -> tensors.Tensors:
    if not isinstance(example, Mapping):
        arguments = example if isinstance(example, tuple) else (example,)
        try:
            example = inspect.signature(module.forward).bind_partial(*arguments).arguments
        except TypeError as error:
            raise InputError(f"the inputs from {source} do not fit the module: {error}. Correct them.") from None
    for name, value in example.items():
        if not hasattr(value, "dtype"):
            raise InputError(
                f"input {name!r} from {source} is a {type(value).__name__}. Give tensors only, and bind the other "
                "arguments in a module around this one."
            )
    return example


def _of_inputs(ranges: Ranges) -> Profile:
    """A module's axes have no names before it is exported, so ranges are given as shapes of its inputs."""
    profile = {}
    for name, corners in ranges.items():
        shapes = [corner if isinstance(corner, list) else [corner] for corner in corners]
        if len(shapes) not in (1, 3):
            raise InputError(f"the range of {name!r} is {corners}. Give one shape, or three for min, opt and max.")
        profile[name] = ShapeRange(*map(tuple, shapes * (3 // len(shapes))))
    return profile
