"""A saved folder appears whole or not at all, and nothing else is lost."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from poebridge_fast.models.checkpoints import destination

from ..factory import ROOT

OLD = {"config.json": "old", "model-00001-of-00002.safetensors": "old", "vocab.json": "old"}
NEW = {"config.json": "new", "model.safetensors": "new"}


def filled(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def files_in(folder):
    return {str(x.relative_to(folder)): x.read_text() for x in folder.rglob("*") if x.is_file()}


def save(folder, overwrite=False, source=None, meanwhile=lambda: None):
    with destination.staged(folder, source, overwrite) as staging:
        filled(staging, NEW)
        meanwhile()


def test_a_new_folder_an_empty_one_a_link_and_a_checkpoint_that_may_go(tmp_path):
    (tmp_path / "empty").mkdir(0o750)
    (tmp_path / "link").symlink_to(filled(tmp_path / "old", OLD))
    save(tmp_path / "new" / "deeper")
    save(tmp_path / "empty")
    save(tmp_path / "link", overwrite=True)
    assert all(files_in(tmp_path / name) == NEW for name in ("new/deeper", "empty", "old"))
    assert (
        sorted(os.listdir(tmp_path)) == ["empty", "link", "new", "old"] and (tmp_path / "link").is_symlink()
    )
    assert (tmp_path / "empty").stat().st_mode & 0o777 == 0o750


@pytest.mark.parametrize(
    ("files", "overwrite", "error"),
    [
        (OLD, False, "holds a checkpoint already: choose another folder, or pass overwrite=True"),
        (OLD | {"notes.txt": "mine"}, True, "holds notes.txt, which is not among"),
        (OLD | {"vocab.txt/thesis.tex": "mine"}, True, "holds vocab.txt/, which is not among"),
        ({"config.json": "of another program"}, True, "neither empty nor a checkpoint"),
    ],
)
def test_an_occupied_folder_is_left_alone(tmp_path, files, overwrite, error):
    with pytest.raises(ValueError, match=error):
        save(folder := filled(tmp_path / "out", files), overwrite)
    assert files_in(folder) == files and os.listdir(tmp_path) == ["out"]


def test_so_are_the_source_a_file_and_the_working_folder(tmp_path, monkeypatch):
    folder = filled(tmp_path / "out", OLD)
    (links := tmp_path / "links").mkdir()
    (links / "config.json").symlink_to(folder / "config.json")
    for source in (folder, links):
        with pytest.raises(ValueError, match="holds the checkpoint that the model is read from"):
            save(folder, True, source)
    with pytest.raises(ValueError, match="is a file"):
        save(folder / "config.json", True)
    with pytest.raises(ValueError, match=r"config\.json is not a writable folder"):
        save(folder / "config.json" / "out")
    monkeypatch.chdir(folder)
    with pytest.raises(ValueError, match="is the working folder"):
        save(Path("."), True)
    assert files_in(folder) == OLD


def test_a_folder_that_fills_meanwhile_is_left_alone(tmp_path):
    with pytest.raises(ValueError, match="holds a checkpoint already"):
        save(tmp_path / "out", meanwhile=lambda: filled(tmp_path / "out", OLD))
    assert files_in(tmp_path / "out") == OLD and os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
@pytest.mark.parametrize("when", ["writing", "renaming"])
def test_a_failure_leaves_the_old_checkpoint(tmp_path, monkeypatch, error, when):
    def fail():
        raise error

    folder, rename = filled(tmp_path / "out", OLD), Path.rename
    monkeypatch.setattr(Path, "rename", lambda x, to: fail() if "partial" in x.name else rename(x, to))
    with pytest.raises(type(error)):
        save(folder, True, meanwhile=fail if when == "writing" else lambda: None)
    assert files_in(folder) == OLD and os.listdir(tmp_path) == ["out"]
    assert not isinstance(error, OSError) or error.filename.endswith("out")


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_kill_leaves_a_hidden_folder_which_the_next_save_removes(tmp_path):
    script = (
        "import os, pathlib, sys\nfrom poebridge_fast.models.checkpoints import destination\n"
        "with destination.staged(pathlib.Path(sys.argv[1]), None, False) as folder:\n"
        "    (folder / 'config.json').touch()\n    os.kill(os.getpid(), 9)"
    )
    assert (
        subprocess.run([sys.executable, "-c", script, tmp_path / "out"], cwd=ROOT).returncode
        == -signal.SIGKILL
    )
    (left,) = os.listdir(tmp_path)
    assert left.startswith(".out.partial-")
    save(tmp_path / "out")
    assert os.listdir(tmp_path) == ["out"]
