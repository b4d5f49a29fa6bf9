"""Writing a case file."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import tomlkit

from trtconform.sources.spec import FORMAT, CaseSpec

_HEADER = "# A trtconform case: pytest runs this file. After changing it, run `pytest --update-golden`.\n"
_REMARKS = {
    "keep_fp32": '"auto", or node names, operator types and module paths, with wildcards',
    "skip": "the model cannot run these, or they need too much memory",
}


def as_toml(spec: CaseSpec) -> str:
    """The text of a case file: the keys that are not at their defaults, and those that are most often changed."""
    always = {"format": FORMAT, "model": spec.model, "precisions": spec.precisions, "keep_fp32": spec.keep_fp32}
    content = _plain(always) | _plain(spec)
    del content["folder"]
    document = tomlkit.item(content)
    for key in _REMARKS.keys() & content.keys():
        document[key].comment(_REMARKS[key])
    for profile in document.get("profiles", ()):
        profile.comment("for each axis: min, opt and max")
    return _HEADER + tomlkit.dumps(document)


def _plain(value: Any) -> Any:
    """As dicts and lists, without the fields that are at their defaults."""
    if dataclasses.is_dataclass(value):
        defaults = {
            field.name: field.default_factory() if callable(field.default_factory) else field.default
            for field in dataclasses.fields(value)
        }
        return _plain({name: item for name, item in vars(value).items() if item != defaults[name]})
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value
