"""Writing a case file."""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from trtconform.sources.spec import FORMAT, CaseSpec

_REMARKS = {
    "keep_fp32": "node names, with wildcards",
    "skip": "the model itself cannot run these",
    "profiles": "for each axis: min, opt and max",
}
_ALWAYS = ("model", "precisions", "keep_fp32")


def as_toml(spec: CaseSpec) -> str:
    own = _changed(spec, _ALWAYS)
    del own["folder"]
    profiles = own.pop("profiles", ())
    lines = ["# A trtconform case: pytest runs this file. After changing it, run `pytest --update-golden`."]
    lines += _table((), {"format": FORMAT} | own)
    for profile in profiles:
        lines += ["", f"[[profiles]]  # {_REMARKS['profiles']}", *(_pair(*each) for each in profile.items())]
    return "\n".join([*lines, ""])


def _changed(item: Any, always: tuple[str, ...] = ()) -> dict[str, Any]:
    """The fields of a dataclass that are not at their defaults."""
    return {
        each.name: getattr(item, each.name)
        for each in dataclasses.fields(item)
        if each.name in always
        or getattr(item, each.name) != (each.default_factory() if callable(each.default_factory) else each.default)
    }


def _table(path: tuple[str, ...], content: Mapping[str, Any]) -> Iterator[str]:
    inner = {
        name: value if isinstance(value, Mapping) else _changed(value)
        for name, value in content.items()
        if isinstance(value, Mapping) or dataclasses.is_dataclass(value)
    }
    if path and (len(inner) < len(content) or not content):
        yield f"\n[{'.'.join(map(_key, path))}]"
    for name, value in content.items():
        if name not in inner:
            yield _pair(name, value) + (f"  # {_REMARKS[name]}" if not path and name in _REMARKS else "")
    for name, value in inner.items():
        yield from _table((*path, name), value)


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _value(name)


def _value(value: Any) -> str:
    """JSON's strings, numbers and lists are TOML's too."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_value, value))}]"
    return repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _pair(name: str, value: Any) -> str:
    return f"{_key(name)} = {_value(value)}"
