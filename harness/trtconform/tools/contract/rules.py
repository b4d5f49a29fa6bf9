"""The rules that a plugin has to keep, and the report on them."""

from dataclasses import dataclass
from enum import StrEnum

from trtconform.errors import Mismatch, Nonconforming
from trtconform.status import Status


class Rule(StrEnum):
    """One thing that TensorRT demands of a plugin. It equals its name in the reports.

    Example:
        >>> Rule.BOUNDS in check_plugin(plugin, samples).broken
    """

    LIFE_CYCLE = "life cycle"
    SERIALIZATION = "serialization"
    FRESH_PROCESS = "fresh process"
    EQUAL_CLONE = "equal clone"
    INDEPENDENT_CLONE = "independent clone"
    SHAPES = "shapes"
    TYPES = "types"
    FORMATS = "formats"
    VALUES = "values"
    STREAM = "stream"
    WRITES_ALL = "writes all"
    BOUNDS = "bounds"
    INPUTS = "inputs"
    ALIASING = "aliasing"
    DIRTY_MEMORY = "dirty memory"
    LEAKS = "leaks"
    NEW_DATA = "new data"
    TWO_CONTEXTS = "two contexts"
    CUDA_GRAPH = "CUDA graph"


DEMANDS = {
    Rule.LIFE_CYCLE: "every step must return, and succeed",
    Rule.SERIALIZATION: "a plugin made from the serialized fields must behave the same",
    Rule.FRESH_PROCESS: "the serialized fields must be enough in another process",
    Rule.EQUAL_CLONE: "a clone must behave the same",
    Rule.INDEPENDENT_CLONE: "a clone must share no state with its original",
    Rule.SHAPES: "it must produce the shapes that it declares, at each shape in turn",
    Rule.TYPES: "it must write the types that it declares",
    Rule.FORMATS: "it must work in every format that it accepts",
    Rule.VALUES: "its outputs must match the reference, with every tactic",
    Rule.STREAM: "it must read and write only in the order of the stream that it is given",
    Rule.WRITES_ALL: "it must write every element of its outputs",
    Rule.BOUNDS: "it must write nothing outside its outputs and workspace",
    Rule.INPUTS: "it must leave alone the inputs that it does not alias",
    Rule.ALIASING: "an aliased output must work in its input's memory",
    Rule.DIRTY_MEMORY: "it must not rely on zeroed outputs or workspace",
    Rule.LEAKS: "its memory must not grow with the number of shape changes",
    Rule.NEW_DATA: "new data at the same shapes must give new results",
    Rule.TWO_CONTEXTS: "two contexts that run at once on two streams must not disturb each other",
    Rule.CUDA_GRAPH: "if enqueue can be captured in a CUDA graph, every replay must be right",
}


@dataclass(frozen=True)
class ContractReport:
    """What `check_plugin` found. It is true if it came to its end with no rule broken; ``str()`` says what was seen.

    Example:
        >>> report = check_plugin(plugin, samples)
        >>> assert report.passed, str(report)
    """

    plugin: str
    broken: dict[Rule, str]
    """With what was seen."""
    not_checked: dict[Rule, str]
    """With the reason."""
    headroom: float = 1.0
    """Of the error budget, on the sample that used most of it."""
    timed_out: str | None = None
    """The step that did not end in time. That is put down to no rule."""

    @property
    def kept(self) -> list[Rule]:
        return [rule for rule in Rule if rule not in self.broken and rule not in self.not_checked]

    @property
    def passed(self) -> bool:
        return not (self.broken or self.timed_out)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        lines = [f"{self.plugin} keeps {len(self.kept)} of the {len(Rule)} rules"]
        if self.timed_out:
            lines.append(f"timed out: {self.timed_out}")
        for rule, seen in self.broken.items():
            lines += [f"breaks the rule '{rule}': {DEMANDS[rule]}.", *(f"  {line}" for line in seen.splitlines())]
        for why in dict.fromkeys(self.not_checked.values()):
            rules = [rule for rule, reason in self.not_checked.items() if reason == why]
            lines.append(f"not checked: {', '.join(rules)}: {why}")
        return "\n".join(lines)

    def require(self) -> None:
        if self.broken:
            raise Mismatch(str(self))
        if self.timed_out:
            raise Nonconforming(str(self), failure=Status.TIMED_OUT)
