"""Finding TensorRT's reason in all that it says of a failure."""

import re

_LONGEST = 300
_NODE = re.compile(r"^  node .*? \((\w*)\): (.*)", re.MULTILINE)
_LOGGED = re.compile(r"\[(?:error|critical)\] (.*?)(?=\n  \[\w+\] |\Z)", re.DOTALL)
_PREAMBLE = re.compile(r"^.*?Error Code \d+: |^Assertion failed: ")


def reason(text: str) -> str:
    """The parser's, or else the first error in the log, or else the first line."""
    logged, node = _LOGGED.findall(text), _NODE.search(text)
    said = logged[0] if logged else text.partition("\n")[0]
    if node and node[2] == "false":
        said = f"the parser has no {node[1]}"
    elif node and not (node[2].startswith("Invalid Node") and "Error Code" in said):
        said = f"{node[1]}: {_PREAMBLE.sub('', node[2])}".removeprefix(": ")
    said = " ".join(_PREAMBLE.sub("", said).split())
    return said if len(said) <= _LONGEST else f"{said[:_LONGEST]}..."


def gist(text: str) -> str:
    """The reason's first words, without its names and numbers."""
    return " ".join(re.sub(r"\{.*|\[.*?\]|'.*?'|\".*?\"|\S*\d\S*", "", reason(text)).split()[:8])
