"""Each example does what its README shows: the same lines, apart from measured figures, and the same exit codes."""

import re
import shlex
import shutil
import sys
from dataclasses import dataclass

import pytest
from projects import CHECKOUT, PYTEST

from trtconform.backends import machine

EXAMPLES = CHECKOUT / "examples"
PROGRAMS = {"python": [sys.executable], "pytest": PYTEST, "trtconform": [sys.executable, "-m", "trtconform"]}
LEFT_BY_A_RUN = shutil.ignore_patterns("golden", "reports", "*.onnx", "*.np[yz]", "__pycache__", ".*")
ELLIPSIS = "..."
PROGRESS = re.compile(r"\[ *\d+ s\]")
FIGURE = re.compile(r"-?\d+(?:\.\d+)*(?:e[-+]\d+|%|×)|-?\d+(?:\.\d+)+s?(?: \([\d:]+\))?")
OF_SINGLE_VALUES = ("over the limit:", "worst:")
"""The counts and indices in these lines depend on the last bits of a result."""


@dataclass
class Command:
    line: str
    shown: list[str]
    code: int = 0


def commands_of(readme):
    """A command exits with 0, unless ``echo $?`` follows it and shows another code."""
    commands = []
    for block in re.findall(r"```console\n(.*?)```", readme, re.DOTALL):
        for entry in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            line, *shown = entry.splitlines()
            if line == "echo $?":
                commands[-1].code = int(shown[0])
            else:
                commands.append(Command(line, shown))
    return commands


def without_figures(lines):
    for line in lines:
        line = " ".join(line.split())
        if line.startswith(OF_SINGLE_VALUES):
            line = re.sub(r"\d+", "0", line)
        if line and not PROGRESS.match(line):
            yield FIGURE.sub("N", line)


def is_shown_by(shown, output):
    """An ellipsis stands for any lines or, within a line, for any text."""
    pattern = ""
    for line in without_figures(shown):
        pattern += r"(?:.*\n)*" if line == ELLIPSIS else ".*".join(map(re.escape, line.split(ELLIPSIS))) + r"\n"
    return bool(re.fullmatch(pattern, "".join(f"{line}\n" for line in without_figures(output.splitlines()))))


@pytest.mark.builder
@pytest.mark.skipif(bool(machine.gpus()), reason="the READMEs show a machine with no GPU")
@pytest.mark.parametrize("name", sorted(path.parent.name for path in EXAMPLES.glob("*/README.md")))
def test_an_example_does_what_its_readme_shows(name, project):
    shutil.copytree(EXAMPLES / name, project.folder, ignore=LEFT_BY_A_RUN, dirs_exist_ok=True)
    commands = commands_of((EXAMPLES / name / "README.md").read_text())
    assert commands
    for command in commands:
        program, *arguments = shlex.split(command.line)
        run = project.run([*PROGRAMS.get(program, [program]), *arguments])
        assert run.code == command.code, command.line
        assert is_shown_by(command.shown, run.output), command.line


def test_only_figures_may_differ_from_what_is_shown():
    shown = ["...", "fp16  passed  6.5e-04", "3 passed in 2.59s"]
    assert is_shown_by(shown, "table\nfp16 passed 7.1e-04\n\n3 passed in 10.02s")
    assert not is_shown_by(shown, "fp16 FAILED 6.5e-04\n3 passed in 2.59s")
    assert not is_shown_by(shown, "fp16 passed 6.5e-04\n2 passed in 2.59s")
    assert not is_shown_by(shown, "fp16 passed 6.5e-04\na warning\n3 passed in 2.59s")


def test_pytest_in_the_checkout_collects_no_example(project):
    shutil.copytree(EXAMPLES, project.folder / "examples", ignore=LEFT_BY_A_RUN)
    assert project.pytest("--collect-only").code == pytest.ExitCode.NO_TESTS_COLLECTED
