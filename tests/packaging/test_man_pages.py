"""What the man pages say beside their options, which engine/test_manual.py checks."""

import re
from pathlib import Path

import pytest

from small_traces import nanhunt

ROOT = Path(__file__).parents[2]
PAGES = {page.stem: page.read_text().replace("\\-", "-") for page in ROOT.glob("man/*.1")}

each_page = pytest.mark.parametrize("name", sorted(PAGES))


def section(name, title):
    found = re.search(rf"^\.SH {title}\n(.*?)(?=^\.SH|\Z)", PAGES[name], re.MULTILINE | re.DOTALL)
    return found[1] if found else ""


def help_of(*words):
    done = nanhunt(*words, "--help")
    assert done.returncode == 0
    return done.stdout


@each_page
def test_examples_use_options_that_exist(name):
    examples = re.findall(r"^nanhunt (\w+)(.*)", section(name, "EXAMPLES"), re.MULTILINE)
    assert examples
    for subcommand, rest in examples:
        options = re.findall(r" (--?[a-z][a-z-]*)", rest.split(" -- ")[0])
        assert set(options) <= set(re.findall(r"--?[a-z][a-z-]*", help_of(subcommand)))


def test_pages_have_the_variables_that_the_command_reads_and_sets():
    sources = [*ROOT.glob("app/*.cpp"), *ROOT.glob("lib/**/*.cpp")]
    code = "".join(source.read_text() for source in sources)
    described = "".join(section(name, "ENVIRONMENT") for name in PAGES)
    used = set(re.findall(r'env\("(NANHUNT_\w+)"', code))
    assert set(re.findall(r"NANHUNT_\w+", described)) == used != set()


def test_main_page_names_the_schemas():
    named = set(re.findall(r"\S+\.schema\.json", section("nanhunt", "FILES")))
    assert named == {schema.name for schema in ROOT.glob("schemas/*")}


@each_page
def test_page_refers_to_pages_that_exist(name):
    assert set(re.findall(r"^\.BR (nanhunt\S*) \(1\)", PAGES[name], re.MULTILINE)) <= PAGES.keys()
