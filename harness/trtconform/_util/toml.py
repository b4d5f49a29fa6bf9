"""Reading TOML into dataclasses, with one message for each thing that can be wrong in it.

Keys are found in any letter case and with hyphens for underscores, and one value stands for a list of it.
"""

import dataclasses
import difflib
import tomllib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, TypeVar, get_args, get_origin, get_type_hints

from pydantic import AfterValidator, PlainValidator, TypeAdapter, ValidationError

from trtconform._util.files import read_text
from trtconform.errors import InputError

T = TypeVar("T")
_MOST_BYTES = 4 << 20
_REMEDIES = {
    "string_type": "Give text in quotes.",
    "int_type": "Give a whole number.",
    "float_type": "Give a number.",
    "bool_type": "Give true or false.",
    "dict_type": "Give a table.",
    "greater_than_equal": "Give a number from {ge} up.",
    "value_error": "{error}",
}
"""By pydantic's type of error."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the closest of the `known` words, or all of them."""
    names = list(known)
    close = difflib.get_close_matches(word, names, 1, 0.6)
    return f"Did you mean {close[0]!r}?" if close else f"There are: {', '.join(names) or 'none'}."


def load(path: Path, newest_format: int) -> dict[str, Any]:
    """The content of a file, without its ``format``, which is checked."""
    try:
        content = tomllib.loads(read_text(path, _MOST_BYTES))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not TOML: {error}. Correct it.") from None
    for key in [key for key in content if key.lower() == "format"]:
        number = Reader(path).convert(int, content.pop(key), (key,))
        if not 1 <= number <= newest_format:
            raise InputError(f"{path} has format {number}, which this trtconform does not know. Upgrade trtconform.")
    return content


def plain_keys(table: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """The table with its keys spelled as in `known`. Any other key is refused."""
    found = {}
    for written, value in table.items():
        key = written.lower().replace("-", "_")
        if key not in known:
            raise InputError(f"unknown key {written!r}. {suggestion(key, known)}")
        if key in found:
            raise InputError(f"{key} is there twice. Remove one.")
        found[key] = value
    return found


@dataclasses.dataclass(frozen=True)
class Reader:
    """Makes dataclasses from the tables of one file. Their fields' types say what each key takes."""

    path: Path
    rules: Mapping[str, object] = dataclasses.field(default_factory=dict)
    """By key, a constraint or validator of pydantic's for each of its values. A `ValueError` holds the remedy."""

    def error(self, problem: object, table: tuple[str, ...] = ()) -> InputError:
        """The error for a `problem` in the table that has these keys."""
        place = f"{self.path}, [{'.'.join(table)}]" if table else self.path
        return InputError(f"{place}: {problem}")

    def build(self, kind: type[T], content: Any, table: tuple[str, ...] = (), **fixed: Any) -> T:
        """The dataclass `kind` from a table's `content`. The `fixed` fields are no keys of the file."""
        types = {name: hint for name, hint in get_type_hints(kind).items() if name not in fixed}
        content = self.convert(dict, content, table)
        try:
            content = plain_keys(content, types)
        except InputError as error:
            raise self.error(error, table) from None
        required = [name for name in _without_default(kind) if name not in fixed]
        if missing := [name for name in required if content.get(name) in (None, "", [])]:
            raise self.error(f"{missing[0]} is missing: give {' and '.join(required)}.", table)
        values = {
            key: self.convert(types[key], value, (*table, key), self.rules.get(key))
            for key, value in content.items()
            if not (value == {} and get_origin(types[key]) is UnionType)  # an optional table that is empty
        }
        try:
            return kind(**values, **fixed)
        except InputError as error:
            raise self.error(error, table) from None

    def convert(self, kind: Any, value: Any, keys: tuple[str, ...], rule: object = None) -> Any:
        """The `value` that the file has under `keys`, as the type `kind`."""
        origin = get_origin(kind)
        inner = get_args(kind)
        if origin is UnionType and inner[1] is type(None):
            return self.convert(inner[0], value, keys, rule)
        if origin is tuple:
            items = value if isinstance(value, list) else [value]
            return tuple(self.convert(inner[0], item, keys, rule) for item in items)
        if origin is Mapping:
            named = self.convert(dict, value, keys)
            return {name: self.convert(inner[1], item, (*keys, name), rule) for name, item in named.items()}
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            return self.build(kind, value, keys)
        try:
            return TypeAdapter(Annotated[kind, rule]).validate_python(value, strict=True)
        except InputError as error:
            raise self.error(f"{keys[-1]}: {error}", keys[:-1]) from None
        except ValidationError as error:
            found = error.errors()[-1]
            remedy = _REMEDIES.get(found["type"], "{msg}.").format(msg=found["msg"], **found.get("ctx", {}))
            raise self.error(f"{keys[-1]} is {value!r:.60}. {remedy}", keys[:-1]) from None


def within(least: int, most: int) -> object:
    """The rule for a number from `least` to `most`."""

    def check(number: int) -> int:
        if not least <= number <= most:
            raise ValueError(f"Give a number from {least} to {most}.")
        return number

    return AfterValidator(check)


def one_of(known: Iterable[str]) -> object:
    """The rule for one of the `known` words, in any letter case and with spaces, hyphens or underscores."""

    def plain(word: object) -> str:
        return " ".join(str(word).lower().replace("-", " ").replace("_", " ").split())

    words = {plain(word): word for word in known}

    def choose(word: object) -> str:
        if plain(word) not in words:
            raise ValueError(suggestion(str(word), [str(name) for name in words.values() if name]))
        return words[plain(word)]

    return PlainValidator(choose)


def _without_default(kind: Any) -> list[str]:
    return [
        field.name
        for field in dataclasses.fields(kind)
        if field.default is field.default_factory is dataclasses.MISSING
    ]
