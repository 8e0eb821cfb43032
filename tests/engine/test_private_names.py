"""Private names are reached only through the tables, and `record` says when it was blind."""

import ast
import json
import sys
from pathlib import Path

import pytest

import nanhunt
from nanhunt.private import EVERYTHING, WATCH, Limitation, PrivateNames, Unsupported, locate
from small_traces import nanhunt as command

PACKAGE = Path(nanhunt.__file__).parent
PRIVATE_PACKAGES = ("tensorflow.python", "tensorflow.core", "keras.src", "jaxlib")
# Documented parts of the standard library.
PUBLIC = {"_asdict", "_replace", "_make", "_fields", "_getframe", "_exit"}
LOOK_UPS = {"getattr", "hasattr", "setattr", "delattr", "attrgetter", "get"}


def is_private(name):
    is_special = name.endswith("__") and name != "__internal__"
    return name.startswith("_") and not is_special and name not in PUBLIC


def private_uses(source, own=()):
    for node in ast.walk(ast.parse(source)):
        names = []
        if isinstance(node, ast.Attribute):
            if not (isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")):
                names = [node.attr] if node.attr not in own else []
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{x.name}".strip(".") for x in node.names]
            yield from (path for path in paths if path.startswith(PRIVATE_PACKAGES))
            names = [part for path in paths for part in path.split(".")]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] in LOOK_UPS:
            texts = [x.value for x in node.args if isinstance(x, ast.Constant)]
            names = [text for text in texts if isinstance(text, str) and text not in own]
        yield from filter(is_private, names)


def own_names():
    """The private attributes of nanhunt's own classes."""
    for file in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ClassDef):
                yield from (x.name for x in node.body if isinstance(x, ast.FunctionDef))
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                yield from [node.attr] if ast.unparse(node.value) == "self" else []


def test_no_file_uses_a_private_name_by_itself():
    own = set(own_names())
    uses = {file: list(private_uses(file.read_text(), own)) for file in PACKAGE.rglob("*.py")}
    assert {file: names for file, names in uses.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        *("x._version", "torch._C.f()", "getattr(x, '_id', None)", "vars(x).get('_modules')"),
        *("import jax._src.core", "from torch import _C", "from tensorflow.python import x"),
    ],
)
def test_such_a_use_would_be_seen(source):
    assert list(private_uses(source))


def test_a_name_is_found_on_a_module_a_class_or_its_instances():
    assert locate("json:decoder.JSONDecoder.decode") == (json.JSONDecoder, "decode")
    assert locate("json:JSONDecoder.parse_float") is None
    assert locate("json:JSONDecoder.parse_float", True) == (json.JSONDecoder, "parse_float")
    for path in ("json:JSONDecoder.gone", "json:Gone.decode", "json.gone:loads", "gone:x"):
        assert locate(path, True) is None


def test_a_missing_name_is_told_once_and_stops_only_its_way(capsys):
    names = PrivateNames("jax", "JAX", "9.1.0")
    assert names.find("json:gone", Limitation("nothing"), older="json:loads") is json.loads
    missing = names.find("json:gone", WATCH)
    assert names.getter("json:JSONDecoder.gone", WATCH, 7)(json.JSONDecoder()) == 7
    assert capsys.readouterr().err == f"nanhunt: JAX 9.1.0 has no json.gone, so {WATCH.text}\n"
    names.require("record")
    for refused in (missing, lambda: names.require("watch")):
        with pytest.raises(Unsupported, match="has no json.gone"):
            refused()


@pytest.mark.parametrize(("version", "works"), [("0.8.12", False), ("0.9.0", True), ("0.10", True)])
def test_a_release_before_the_oldest_is_refused(version, works):
    names = PrivateNames("jax", "JAX", version)
    names.refuse_before((0, 9))
    assert names.has(EVERYTHING) == works


STEP = "log_for(record_settings()['path']).write('step', step=0, checked=1, framework='pytorch'"
TRAINS = f"{STEP}, trains=True)"
LOADS = f"{STEP}, trains=False)"
NO_JAX = "note_blind('why', 'jax')"


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("pass", 3),
        (TRAINS, 0),
        (f"{TRAINS}; {NO_JAX}", 0),
        (f"{LOADS}; {NO_JAX}", 3),
        (f"{TRAINS} if os.fork() else {NO_JAX}; os.wait() if PID == os.getpid() else 0", 3),
        (f"{TRAINS}; note_blind('why', 'pytorch')", 3),
        (f"{TRAINS}; note_blind('why')", 3),
        (f"{NO_JAX}; exit(7)", 7),
    ],
    ids=str,
)
def test_record_succeeds_only_if_it_saw_the_training(code, status, tmp_path):
    start = "import os; from nanhunt.runlog import *; PID = os.getpid()"
    done = command("record", "--", sys.executable, "-c", f"{start}; {code}", cwd=tmp_path)
    assert done.returncode == status, done.stderr
    assert ("unseen: why" in done.stderr) == (status == 3 and "blind" in code)
