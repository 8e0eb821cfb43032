"""The man pages agree with the command."""

import re
import subprocess
from pathlib import Path

import pytest

from small_traces import nanhunt

MANUAL = Path(__file__).parents[2] / "man"
FLAG = r"--?[a-z][a-z-]*"

each_page = pytest.mark.parametrize("page", sorted(page.stem for page in MANUAL.glob("*.1")))


def help_of(page):
    done = nanhunt(*page.split("-")[1:], "--help")
    assert done.returncode == 0, done.stderr
    return done.stdout


def subcommands():
    listing = help_of("nanhunt").lower().split("subcommands:")[1]
    return re.findall(r"^  (\w+)  ", listing, re.MULTILINE)


def section(page, title):
    # So wide that only an entry starts a line, never a flag that a sentence mentions.
    command = ["mandoc", "-T", "ascii", "-O", "width=1000", MANUAL / f"{page}.1"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    text = re.sub(".\b", "", text)
    return re.search(rf"^{title}\n(.*?)^\S", text, re.MULTILINE | re.DOTALL).group(1)


def flags_that_start_lines(text):
    entries = re.findall(rf"^ {{1,10}}({FLAG})(?:[^,\n]{{0,12}}, *({FLAG}))?", text, re.MULTILINE)
    return {flag for entry in entries for flag in entry if flag}


def test_every_subcommand_has_a_page_that_the_main_one_lists():
    pages = {f"nanhunt-{name}" for name in subcommands()}
    assert pages == {page.stem for page in MANUAL.glob("nanhunt-*.1")}
    assert pages == set(re.findall(r"nanhunt-\w+", section("nanhunt", "SUBCOMMANDS")))


@each_page
def test_page_is_well_formed(page):
    done = subprocess.run(["mandoc", "-T", "lint", MANUAL / f"{page}.1"], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    assert section(page, "NAME").split()[0] == page


@each_page
def test_page_has_the_flags_of_the_help(page):
    in_help = flags_that_start_lines(help_of(page))
    assert "--help" in in_help
    assert flags_that_start_lines(section(page, "OPTIONS")) | {"-h", "--help"} == in_help


@each_page
def test_page_has_the_choices_of_the_help(page):
    options = section(page, "OPTIONS")
    for flag, choices in re.findall(rf"({FLAG}) \w*:?\{{(.*?)\}}", help_of(page)):
        assert f"{flag} {choices.replace(',', '|')}\n" in options
