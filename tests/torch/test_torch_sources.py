"""Code is found in odd places and encodings, at the prompt and in a notebook."""

import os
import subprocess
import sys

import pytest

from helpers import first_finding

SOURCE = """{header}
import torch, nanhunt
with nanhunt.record("trace.h5"):
    torch.zeros(2, requires_grad=True).log().sum().backward()  # défaut
"""


def test_sources_in_odd_places_and_encodings(tmp_path):
    sources = {
        "mon modèle.py": SOURCE.format(header="").encode(),
        "latin.py": SOURCE.format(header="# coding: latin-1").encode("latin-1"),
        os.fsdecode(b"caf\xe9.py"): SOURCE.format(header="")
        .replace("\n", "\r\n")
        .encode("utf-8-sig"),
    }
    for name, source in sources.items():
        (tmp_path / name).write_bytes(source)
        folder = tmp_path / f"traces of {name}"
        folder.mkdir()
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            exec(compile(source, str(tmp_path / name), "exec"), {})
        location = first_finding(folder)["location"]
        assert (location["line"], location["code"][-8:]) == (4, "# défaut")


def test_code_typed_at_the_prompt(tmp_path):
    typed = SOURCE.format(header="") + "\n"
    subprocess.run([sys.executable, "-i"], input=typed, text=True, cwd=tmp_path, check=True)
    finding = first_finding(tmp_path / "trace.h5")
    assert finding["cause"] == "log-of-nonpositive"
    assert finding["location"]["file"].startswith("<")


def test_code_in_a_notebook_cell(tmp_path):
    cell = SOURCE.format(header="")
    shell = f"import IPython; IPython.InteractiveShell().run_cell({cell!r}).raise_error()"
    environment = {**os.environ, "IPYTHONDIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", shell], cwd=tmp_path, env=environment, check=True)
    assert first_finding(tmp_path / "trace.h5")["location"]["code"].endswith("# défaut")
