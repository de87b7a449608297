"""The manual's links lead somewhere, the files that it names exist, and its commands parse."""

import re
import shlex

import pytest

from support.paths import ROOT
from tilefit.cli import main as cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    text = re.sub("`[^`]*`", "", prose(page))
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        yield (page.parent / target if target else page).resolve(), anchor


@each_page
def test_links(page):
    for target, anchor in links(page):
        assert target.exists() and (not anchor or anchor in anchors(target)), (target, anchor)


def test_the_readme_leads_to_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= {target for target, _ in links(PAGES[0])}


@pytest.mark.parametrize(
    "page", [x for x in PAGES if x.name != "extending.md"], ids=lambda x: x.name
)
def test_named_files_exist(page):
    """The guides name files that the reader is to make, and have a test of their own."""
    folders = ("src", "tests", "benchmarks", "scripts", "examples")
    files = [f"/{x.relative_to(ROOT)}" for name in folders for x in (ROOT / name).rglob("*.*")]
    for name in re.findall(r"`([\w/]+\.(?:py|ll))`", prose(page)):
        assert any(file.endswith(f"/{name}") for file in files), name


def test_commands_parse():
    count = 0
    for page in PAGES:
        for kind, block in BLOCK.findall(page.read_text()):
            prompt = "" if kind == "sh" else r"\$ "
            for line in re.findall(rf"^{prompt}tilefit (.*)", block, re.MULTILINE):
                cli._parser().parse_args(shlex.split(line, comments=True))
                count += 1
    assert count > 20
