"""The findings, from findings.toml."""

import functools
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A fault or a refusal of TensorRT that has been confirmed."""

    name: str
    section: str
    """Its heading in docs/evidence/findings.md."""
    summary: str
    """For a failure's message."""
    fault: str
    """For the table of findings, in Markdown."""
    control: str = ""
    """How a graph that passes differs."""
    tensorrt: str
    versions: Sequence[str]
    """The major and minor versions in which it was seen."""
    precisions: Sequence[str] = ()
    """Empty for all."""
    failure: Sequence[str]
    """How a case with it ends."""
    operators: Sequence[str] = ()
    """The operators, or the domains, of the nodes at which it shows. `conditions` may ask more of such a node."""
    log: str = ""
    """A regular expression for what TensorRT says."""
    workaround: str
    rewrite: str = ""
    """The rule that ``trtconform fix`` tries first."""
    fp32: bool = False
    """Whether the workaround is to keep those nodes in fp32."""

    @property
    def seen_in(self) -> str:
        """As in ``TensorRT-RTX 1.6 and 1.7``."""
        return f"{self.tensorrt} {' and '.join(self.versions)}"

    def is_of(self, release: str | None) -> bool:
        """Whether it was seen in a release such as ``TensorRT-RTX 1.6.1.120``."""
        name, _, version = (release or "").partition(" ")
        return name == self.tensorrt and ".".join(version.split(".")[:2]) in self.versions


@functools.cache
def findings() -> list[Finding]:
    """All of them, in the order of their file."""
    tables = tomllib.loads(resources.files(__package__).joinpath("findings.toml").read_text(encoding="utf-8"))
    return [Finding(name=name, **table) for name, table in tables.items()]
