"""The reference has all that the code offers and nothing else, and every link leads somewhere."""

import argparse
import dataclasses
import inspect
import re
import tomllib

import pytest
from markdown_it import MarkdownIt
from projects import CHECKOUT

import trtconform
from trtconform import BuilderSettings, Case, CaseResult, Cause, Check, Item, LayersVerdict, Loss, Subject, Tolerance
from trtconform.cli.arguments import parser
from trtconform.model.decoded import Decoded
from trtconform.model.result import Build, Error
from trtconform.pytest_plugin import fixtures
from trtconform.pytest_plugin.options import OPTIONS
from trtconform.reporting.results import Results, make_entry
from trtconform.sources import spec
from trtconform.sources.tokens import TokenBudget
from trtconform.tools import known_issues
from trtconform.tools.history.entries import Entry, Figures

PACKAGE = CHECKOUT / "harness/trtconform"
DOCS = CHECKOUT / "docs"
EXAMPLES = sorted((CHECKOUT / "examples").glob("*/README.md"))
PAGES = [*CHECKOUT.glob("*.md"), *sorted(DOCS.rglob("*.md")), CHECKOUT / "examples/README.md", *EXAMPLES]
MARKDOWN = MarkdownIt().enable("table")


def title(page):
    return str(page.relative_to(CHECKOUT))


def section(page, heading):
    """The text under a second-level heading."""
    text = (DOCS / page).read_text()
    assert f"\n## {heading}\n" in text
    return text.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]


def entries(text):
    """Each piece of code in the first column of a table, with its whole row."""
    found = {}
    for row in re.findall(r"^\| `.*", text, re.MULTILINE):
        found |= dict.fromkeys(re.findall("`(.*?)`", row.split(" | ")[0]), row)
    return found


def rows(text):
    """As `entries`, by names without their arguments."""
    return {re.split("[ (]", entry)[0]: row for entry, row in entries(text).items()}


def fields(kind, *without):
    return {field.name for field in dataclasses.fields(kind)} - set(without)


def blocks(page, language):
    return [token.content for token in MARKDOWN.parse(page.read_text()) if token.info == language]


def commands():
    (action,) = [action for action in parser()._actions if isinstance(action, argparse._SubParsersAction)]
    return action.choices


def test_every_command_is_listed():
    listed = re.findall(r"^\| \[`(\w+)`\]", (DOCS / "reference/commands.md").read_text(), re.MULTILINE)
    assert set(listed) == set(commands())


@pytest.mark.parametrize("command", commands())
def test_a_command_has_the_documented_options_and_defaults(command):
    text = section("reference/commands.md", f"trtconform {command}")
    prose = re.sub(r"^\|.*", "", text, flags=re.MULTILINE)
    documented = rows(text)
    for shared in ("Options that describe a model", "Options for running a model"):
        if f"(#{anchor(shared)})" in prose:
            documented |= rows(section("reference/commands.md", shared))
    actions = [action for action in commands()[command]._actions if action.dest != "help"]
    offered = {name: action for action in actions for name in action.option_strings or [action.metavar]}
    assert set(documented) == set(offered)
    for name, action in offered.items():
        if action.default and isinstance(action.default, str | int):
            assert re.search(rf"default\b[^.]* `?{re.escape(str(action.default))}`?[.,]", documented[name]), name


def is_fixture(name):
    return not name.startswith("_") and type(getattr(fixtures, name)) is type(fixtures.precision)


def stored_check():
    failed = Check(passed=False, heat={"rows": []}, parts={"[:, 0:4]": 0.1})
    return CaseResult(checks=(failed,)).as_json()["checks"][0]


def in_the_source(pattern):
    return {name for path in PACKAGE.rglob("*.py") for name in re.findall(pattern, path.read_text())}


TABLES = {
    ("reference/pytest.md", "Options"): {f"--{name}" for name in OPTIONS},
    ("reference/pytest.md", "Markers"): in_the_source(r'addinivalue_line\("markers", "(\w+)'),
    ("reference/pytest.md", "Fixtures"): set(filter(is_fixture, vars(fixtures))),
    ("reference/pytest.md", "The checks of `golden`"): {
        f"golden.{name}" for name in vars(trtconform.Judge) if name.startswith("check")
    },
    ("reference/case-files.md", "Keys"): {"format", *fields(spec.CaseSpec, "folder")},
    ("reference/case-files.md", "inputs"): fields(spec.Recipe),
    ("reference/case-files.md", "tolerances"): fields(Tolerance),
    ("reference/case-files.md", "builder"): fields(BuilderSettings),
    ("reference/case-files.md", "tokens"): fields(TokenBudget),
    ("reference/inputs.md", "Generated samples"): set(spec.SWEEP),
    ("reference/known-issues.md", "Keys"): fields(known_issues.Issue, "name", "file", "measured"),
    ("reference/results.md", "The run"): {"earlier", *Results({}).as_json()},
    ("reference/results.md", "tests"): set(make_entry("test", "passed", None, 0.0, None)),
    ("reference/results.md", "checklist"): fields(Item),
    ("reference/results.md", "checks"): set(stored_check()),
    ("reference/results.md", "builds"): fields(Build),
    ("reference/results.md", "layers"): fields(LayersVerdict),
    ("reference/results.md", "loss"): fields(Loss),
    ("reference/results.md", "decoding"): fields(Decoded),
    ("reference/history.md", "An entry"): set(Entry.model_fields),
    ("reference/history.md", "A test"): set(Figures.model_fields),
    ("reference/python.md", "Case"): fields(Case),
    ("failures.md", "Whose fault it is"): set(Cause.__members__),
    ("plans.md", "Test an engine's life cycle"): set(trtconform.Stage),
}


@pytest.mark.parametrize(("page", "heading"), TABLES)
def test_a_table_has_the_names_that_the_code_has(page, heading):
    assert set(rows(section(page, heading))) == TABLES[page, heading]


def test_every_subject_kind_of_failure_and_rule_is_documented():
    assert set(entries(section("checklist.md", "The items"))) == set(Subject)
    assert set(entries(section("reference/known-issues.md", "Kinds of failure"))) == set(known_issues.KINDS)
    first_cells = re.findall(r"^\| (.*?) \|", section("reference/plugins.md", "The contract"), re.MULTILINE)[1:]
    assert {rule for cell in first_cells for rule in cell.split(", ")} == set(trtconform.Rule)


def test_every_field_of_an_error_is_documented():
    row = rows(section("reference/results.md", "tests"))["error"]
    assert fields(Error) <= set(re.findall("`(.*?)`", row))


def test_every_environment_variable_is_documented():
    documented = {name for name in rows((DOCS / "reference/environment.md").read_text()) if "TRTCONFORM" in name}
    assert documented == in_the_source(r"TRTCONFORM_\w+")


def public_entries():
    text = (DOCS / "reference/python.md").read_text()
    for heading in ("Case", "CaseResult"):
        text = text.replace(section("reference/python.md", heading), "")
    return list(entries(text))


def test_every_public_name_is_documented():
    assert sorted(entry.partition("(")[0] for entry in public_entries()) == sorted(trtconform.__all__)
    assert all(hasattr(CaseResult(), name) for name in rows(section("reference/python.md", "CaseResult")))


@pytest.mark.parametrize("entry", [entry for entry in public_entries() if "(" in entry], ids=lambda entry: entry[:20])
def test_a_signature_is_that_of_the_code(entry):
    """The last parameters may be left out, and so may a default."""
    name, _, shown = entry.removesuffix(")").partition("(")
    parameters = list(inspect.signature(getattr(trtconform, name)).parameters.values())
    words = shown.split(", ") if shown else []
    keywords = words[words.index("*") + 1 :] if "*" in words else []
    for position, word in enumerate(word for word in words if word != "*"):
        parameter = parameters[position]
        own, _, default = word.partition("=")
        assert own == parameter.name
        assert (word in keywords) == (parameter.kind == parameter.KEYWORD_ONLY), own
        assert not default or default == repr(parameter.default).replace("'", '"'), own


@pytest.mark.parametrize("page", [page for page in PAGES if "format = 1" in page.read_text()], ids=title)
def test_a_file_that_is_shown_can_be_read(page, tmp_path):
    for text in blocks(page, "toml"):
        (tmp_path / "shown.toml").write_text(text)
        read = spec.read if "model" in tomllib.loads(text) else known_issues.read
        read(tmp_path / "shown.toml")


def test_output_in_the_manual_is_that_of_an_example():
    """The examples' own test runs those. The tutorial's model has to be downloaded."""
    tested = {line for page in EXAMPLES for text in blocks(page, "console") for line in text.splitlines()}
    for page in set(DOCS.rglob("*.md")) - {DOCS / "tutorial.md"}:
        assert {line for text in blocks(page, "console") for line in text.splitlines()} <= tested, title(page)


def anchor(heading):
    """As GitHub makes it."""
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def anchors(page):
    tokens = MARKDOWN.parse(page.read_text())
    return {anchor(tokens[at + 1].content) for at, token in enumerate(tokens) if token.type == "heading_open"}


def links(page):
    inline = [child for token in MARKDOWN.parse(page.read_text()) for child in token.children or ()]
    targets = [token.attrs["href"] for token in inline if token.type == "link_open"]
    return [target for target in targets if not target.startswith("https://")]


def leads_somewhere(link, page):
    path, _, fragment = link.partition("#")
    target = page.parent / path if path else page
    return target.is_file() and (not fragment or fragment in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=title)
def test_every_link_leads_somewhere(page):
    assert [link for link in links(page) if not leads_somewhere(link, page)] == []


@pytest.mark.parametrize(
    ("index", "pages"), [("README.md", list(DOCS.rglob("*.md"))), ("examples/README.md", EXAMPLES)]
)
def test_every_page_is_in_its_index(index, pages):
    index = CHECKOUT / index
    assert set(pages) <= {index.parent / link.partition("#")[0] for link in links(index)}


def test_the_changelog_begins_with_this_version():
    version = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["version"]
    assert re.findall("^## (.*)", (CHECKOUT / "CHANGELOG.md").read_text(), re.MULTILINE)[0] == version
