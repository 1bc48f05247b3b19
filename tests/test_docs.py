"""The documentation's examples run, its links resolve, and its reference covers the public API."""

import enum
import inspect
import re
from dataclasses import fields
from pathlib import Path

import pytest

import torchswarm as ts
from torchswarm.problem.problem import build_problem

ROOT = Path(__file__).parent.parent
PAGES = {path: path.read_text(encoding="utf-8") for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"))}
EXAMPLES = {path: re.findall(r"^```python\n(.*?)^```", text, re.S | re.M) for path, text in PAGES.items()}
API_REFERENCE = PAGES[ROOT / "docs/reference/api.md"]


def list_anchors(text):
    prose = re.sub(r"^```.*?^```", "", text, flags=re.S | re.M)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return [re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", sorted(path for path in PAGES if EXAMPLES[path]), ids=lambda path: path.name)
def test_examples_run_in_order(page, tmp_path, monkeypatch):
    """The examples contain their own assertions."""
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for example in EXAMPLES[page]:
        exec(compile(example, page.name, "exec"), namespace)


def test_links_and_images_resolve():
    broken_links = []
    for page, text in PAGES.items():
        for link in re.findall(r'(?:\]\(|src=")(?!http)([^)"]*)', text):
            target, _, anchor = link.partition("#")
            path = (page.parent / target).resolve() if target else page
            if not path.exists() or (anchor and anchor not in list_anchors(PAGES.get(path, ""))):
                broken_links.append(f"{page.relative_to(ROOT)}: {link}")
    assert broken_links == []


def test_navigation_lists_every_page():
    listed_pages = re.findall(r"- (\S+\.md)$", (ROOT / "mkdocs.yml").read_text(encoding="utf-8"), re.M)
    assert {ROOT / "docs" / name for name in listed_pages} == {path for path in PAGES if path.parent != ROOT}


def test_reference_lists_every_public_name():
    assert set(re.findall(r"^::: torchswarm\.(\w+)$", API_REFERENCE, re.M)) == set(ts.__all__)
    names = [*ts.moves.BUILT_IN_MOVES, *ts.functions.FUNCTIONS]
    assert [name for name in names if not re.search(rf"\b{name}\b", API_REFERENCE)] == []


def test_minimize_declares_every_keyword():
    keywords = {option.name for option in fields(ts.Options)}
    keywords |= inspect.signature(build_problem).parameters.keys() - {"name"}
    keywords |= {"workers", "actors", "timeout", "on_error", "callback", "progress"}
    assert inspect.signature(ts.minimize).parameters.keys() - {"unknown_keywords"} == keywords


@pytest.mark.parametrize("name", [name for name in ts.__all__ if name not in ("functions", "moves")])
def test_docstring_describes_every_parameter(name):
    public_object = getattr(ts, name)
    docstring = public_object.__doc__ or ""
    assert not docstring.startswith(f"{name}(")  # Python generates this for a record without a docstring
    if name == "Options":
        docstring += ts.minimize.__doc__
    is_enumeration = isinstance(public_object, enum.EnumType)
    parameters = public_object.__members__ if is_enumeration else inspect.signature(public_object).parameters
    undocumented_parameters = [
        parameter
        for parameter in parameters
        if not re.search(rf"`{parameter}[`(=]|^[ *]*(\w+, )*{parameter}(, \w+)*: ", docstring, re.M)
    ]
    assert undocumented_parameters == []
