"""The folder that a checkpoint is saved to. It appears whole or not at all, and replaces nothing unasked.

The files are written to a hidden folder beside it, which then takes its name. A process that is killed leaves
that one behind, and the next save to the same name removes it.
"""

import contextlib
import os
import re
import shutil
import socket
import uuid
from collections.abc import Iterator
from pathlib import Path

import psutil

from ...checks import naming

_CHECKPOINT_FILE = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json|(generation_|tokenizer_)?config\.json"
    r"|tokenizer\.(json|model)|vocab\.(json|txt)|merges\.txt|(added_tokens|special_tokens_map)\.json"
    r"|embeddings\.scales|chat_template\.jinja|additional_chat_templates/[^/]+\.jinja"
)


def check(folder: Path, source: Path | None, overwrite: bool, asking: str = "overwrite=True") -> None:
    """Refuse a folder that cannot be saved to. `asking` is how this caller's user asks to overwrite."""
    real = folder.resolve()
    parent = next((each for each in real.parents if each.exists()), real)
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise ValueError(f"{folder} cannot be written: {parent} is not a writable folder")
    if not real.exists():
        return
    if not real.is_dir():
        raise ValueError(f"{folder} is a file, but a checkpoint is saved as a folder")
    if source is not None and source.is_dir() and any(real in x.resolve().parents for x in source.iterdir()):
        raise ValueError(f"{folder} holds the checkpoint that the model is read from: choose another folder")
    if os.path.ismount(real) or real.samefile(os.curdir):
        raise ValueError(
            f"{folder} is the working folder or a mount point, which cannot be replaced: name a new folder "
            "within it"
        )
    if other := next((x for x in _contents(real) if not _CHECKPOINT_FILE.fullmatch(x)), None):
        raise ValueError(
            f"{folder} holds {other}, which is not among a saved checkpoint's files and is never deleted: "
            "choose another folder"
        )
    if any(real.iterdir()):
        if not any(real.glob("*.safetensors")):
            raise ValueError(f"{folder} is neither empty nor a checkpoint: choose another folder")
        if not overwrite:
            raise ValueError(f"{folder} holds a checkpoint already: choose another folder, or pass {asking}")


@contextlib.contextmanager
def staged(folder: Path, source: Path | None, overwrite: bool) -> Iterator[Path]:
    """An empty folder to write to, which becomes `folder` if the block ends well."""
    check(folder, source, overwrite)
    real = folder.resolve()
    prefix = f".{real.name}.partial-{socket.gethostname()}-"
    partial = real.with_name(f"{prefix}{os.getpid()}-{uuid.uuid4().hex[:8]}")
    try:
        with naming(folder):
            real.parent.mkdir(parents=True, exist_ok=True)
            _remove_abandoned(real.parent, prefix)
            partial.mkdir()
            yield partial
            for name in _contents(partial):  # or else a power cut could leave the name on empty files
                with open(partial / name, "rb+") as file:
                    os.fsync(file.fileno())
            check(folder, source, overwrite)  # saving takes a while
            _replace(real, partial)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _contents(folder: Path) -> Iterator[str]:
    for path in sorted(folder.iterdir()):
        if path.is_dir() and path.name == "additional_chat_templates":
            yield from (f"{path.name}/{each.name}" for each in path.iterdir())
        else:
            yield path.name + "/" * path.is_dir()


def _remove_abandoned(parent: Path, prefix: str) -> None:
    for path in parent.iterdir():
        found = re.fullmatch(rf"{re.escape(prefix)}(\d{{1,9}})-[0-9a-f]{{8}}", path.name)
        if found and not psutil.pid_exists(int(found[1])):
            shutil.rmtree(path, ignore_errors=True)


def _replace(folder: Path, new: Path) -> None:
    """No folder can be renamed over a full one, so the old one steps aside until the new one is there."""
    old = folder.with_name(f".{folder.name}.replaced-{uuid.uuid4().hex[:8]}")
    try:
        if folder.exists():
            shutil.copymode(folder, new)
            folder.rename(old)
        new.rename(folder)
    finally:
        if not new.exists():
            shutil.rmtree(old, ignore_errors=True)
        elif old.exists():
            old.rename(folder)
