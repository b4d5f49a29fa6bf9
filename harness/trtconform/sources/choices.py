"""What trtconform has chosen for a model's generated samples, and a case file has no key for."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from trtconform.graph.input_axes import Sizes
from trtconform.sources.spec import Recipe


@dataclass(frozen=True, kw_only=True)
class Choices:
    """The same spec always leads to the same choices."""

    count_of_axes: int = 2
    """For an input of which neither the graph nor a profile says that."""
    moved: Mapping[tuple[int, str], Sizes] = field(default_factory=dict)
    """By profile and name, the sizes of a sample that the model does not run at its own."""
    matched: Mapping[str, Recipe] = field(default_factory=dict)
    """For the sample of that name alone. The others have goldens that may be of other values."""
    notes: tuple[str, ...] = ()
