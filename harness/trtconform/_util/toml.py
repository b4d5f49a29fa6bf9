"""Reading a table of TOML, with a message for each thing that can be wrong in it."""

import difflib
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from trtconform._util.files import read_text
from trtconform._util.parsing import MOST_RANKS
from trtconform.errors import InputError

_MOST_BYTES = 4 << 20
_KINDS = {str: "text in quotes", int: "a whole number", float: "a number", bool: "true or false", dict: "a table"}


def suggestion(word: str, known: Iterable[str]) -> str:
    names = list(known)
    close = difflib.get_close_matches(word, names, 1, 0.6)
    return f"Did you mean {close[0]!r}?" if close else f"There are: {', '.join(names) or 'none'}."


class Table:
    """Keys are found in any letter case, and with hyphens for underscores."""

    def __init__(self, content: dict[str, Any], where: str) -> None:
        self.content, self.where = content, where
        self._asked: list[str] = []

    @classmethod
    def read(cls, path: Path, newest_format: int) -> "Table":
        try:
            table = cls(tomllib.loads(read_text(path, _MOST_BYTES)), str(path))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InputError(f"{path} is not TOML: {error}. Correct it.") from None
        if not 1 <= (number := table.one("format", int, 1)) <= newest_format:
            raise InputError(f"{path} has format {number}, which this trtconform does not know. Upgrade trtconform.")
        return table

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.where}: {problem}")

    def raw(self, key: str) -> Any:
        self._asked.append(key)
        found = [value for name, value in self.content.items() if _plain(name) == key]
        if len(found) > 1:
            raise self.error(f"{key} is there twice. Remove one.")
        return found[0] if found else None

    def _checked(self, key: str, value: Any, kind: type) -> Any:
        if not (type(value) is kind or (kind is float and type(value) is int)):
            raise self.error(f"{key} is {value!r:.60}. Give {_KINDS[kind]}.")
        return value

    def one(self, key: str, kind: type, default: Any = None) -> Any:
        return default if (value := self.raw(key)) is None else self._checked(key, value, kind)

    def count(self, key: str, default: Any = None, least: int = 1, most: int = 2**62) -> Any:
        if (value := self.one(key, int, default)) is not None and not least <= value <= most:
            raise self.error(f"{key} is {value}. Give a number from {least}{f' to {most}' if most < 2**62 else ' up'}.")
        return value

    def require_ranks(self, ranks: Sequence[int]) -> None:
        if not all(1 <= each <= MOST_RANKS for each in ranks):
            raise self.error(f"ranks is {list(ranks)}. Give counts from 1 to {MOST_RANKS}.")

    def several(self, key: str, kind: type) -> tuple[Any, ...]:
        """One value stands for a list of it."""
        value = self.raw(key)
        values = [] if value is None else value if isinstance(value, list) else [value]
        return tuple(self._checked(key, each, kind) for each in values)

    def table(self, key: str) -> "Table":
        return Table(self.one(key, dict, {}), f"{self.where}, [{key}]")

    def tables(self, key: str) -> Iterator[tuple[str, "Table"]]:
        """Those under `key`, by the user's own names."""
        outer = self.table(key)
        for name, value in outer.content.items():
            yield name, Table(outer._checked(name, value, dict), f"{self.where}, [{key}.{name}]")

    def finish(self) -> None:
        for name in self.content:
            if _plain(name) not in self._asked:
                raise self.error(f"unknown key {name!r}. {suggestion(_plain(name), dict.fromkeys(self._asked))}")


def _plain(key: str) -> str:
    return key.lower().replace("-", "_")
