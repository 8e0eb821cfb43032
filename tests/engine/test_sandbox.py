"""A step that runs again changes nothing outside its process, and still gets to its end."""

import asyncio
import csv
import logging
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from os import remove
from pathlib import Path

import h5py
import numpy as np
import pytest

import nanhunt
from nanhunt.catch.sandbox import sandbox
from nanhunt.messages import say


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def append(name):
    with open(name, "a") as file:
        print("again", file=file)


def replace_atomically():
    descriptor, name = tempfile.mkstemp(dir=".")
    with os.fdopen(descriptor, "w") as file:
        file.write("again")
        os.fsync(descriptor)
    os.replace(name, "old.txt")


def write_hdf5():
    with h5py.File("new.h5", "w") as file:
        file["x"] = [1, 2]


EFFECTS = {
    "append": lambda: append("old.txt"),
    "pathlib": lambda: Path("old.txt").write_text("again"),
    "unlink": lambda: Path("old.txt").unlink(),
    "rename": replace_atomically,
    "folders": lambda: (os.makedirs("a/b"), shutil.rmtree("folder")),
    "copy": lambda: shutil.copy("old.txt", "folder"),
    "numpy": lambda: (np.save("new.npy", np.ones(9)), np.savez("new.npz", x=np.ones(9))),
    "hdf5": write_hdf5,
    "system": lambda: os.system("touch new"),
    "subprocess": lambda: subprocess.check_output(["touch", "new"], text=True),
    "thread": lambda: threading.Thread(target=append, args=["old.txt"]).start(),
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder").mkdir()
    (tmp_path / "old.txt").write_text("once")
    return tmp_path


@pytest.mark.parametrize("name", EFFECTS)
def test_the_usual_ways_seem_to_work(name, folder):
    before = contents(folder)
    with sandbox():
        EFFECTS[name]()
        assert (nanhunt.replaying(), Path("old.txt").read_text()) == (True, "once")
    assert (nanhunt.replaying(), contents(folder)) == (False, before)


@pytest.mark.parametrize("effect", [lambda: remove("old.txt"), lambda: sqlite3.connect("new.db")])
def test_other_ways_are_refused(effect, folder):
    before = contents(folder)
    with sandbox(), pytest.raises(PermissionError, match="runs again"):
        effect()
    assert contents(folder) == before


def test_files_that_are_open_keep_what_came_before_and_after(folder, capfd):
    logger = logging.Logger("training")
    logger.addHandler(logging.FileHandler("log.txt"))
    with open("log.csv", "w") as file:
        writer = csv.writer(file, lineterminator="\n")

        def log(number):
            writer.writerow([number])
            logger.warning(number)
            print(number)

        log(1)
        with sandbox():
            log(2)
        log(3)
    logger.handlers[0].close()
    written = [Path("log.csv").read_text(), Path("log.txt").read_text(), capfd.readouterr().out]
    assert written == ["1\n3\n"] * 3


def test_nanhunts_own_message_comes_afterwards(capfd):
    with sandbox():
        print("the step's", file=sys.stderr)
        say("nanhunt's")
    assert capfd.readouterr().err == "nanhunt's\n"


def test_older_threads_go_on_writing_but_take_no_work(folder):
    asked, done = threading.Event(), threading.Event()
    with open("other.txt", "w") as file, ThreadPoolExecutor(2) as pool:
        pool.submit(lambda: (asked.wait(), file.write("theirs"), append("old.txt"), done.set()))
        with sandbox():
            asked.set()
            done.wait()
            pool.submit(append, "new.txt").result()
    assert (Path("other.txt").read_text(), Path("old.txt").read_text()) == ("theirs", "onceagain\n")
    assert not Path("new.txt").exists()


def test_another_threads_event_loop_is_refused_and_the_steps_own_runs():
    loop, calls, started = asyncio.new_event_loop(), [], threading.Event()
    loop.call_soon(started.set)
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    started.wait()
    with sandbox():
        with pytest.raises(PermissionError, match="runs again"):
            loop.call_soon_threadsafe(calls.append, "theirs")
        asyncio.run(asyncio.to_thread(calls.append, "own"))
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()
    assert calls == ["own"]


def test_a_module_that_is_not_imported_is_passed_over(monkeypatch):
    monkeypatch.delitem(sys.modules, "h5py")
    with sandbox():
        assert nanhunt.replaying()


def test_nothing_reaches_a_server():
    with socket.create_server(("127.0.0.1", 0)) as server:
        with sandbox(), socket.create_connection(server.getsockname()) as client:
            client.sendall(b"again")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_file_can_be_written_where_python_lacks_memfd_create(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with sandbox(), open(tmp_path / "new.txt", "w+") as file:
        file.write("again")
        file.seek(0)
        assert file.read() == "again"
    assert not any(tmp_path.iterdir())
