"""From a name to a GGUF's files: a path, any part of a split file, or `owner/repo:QUANT` on the hub."""

import logging
import os
import posixpath
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import huggingface_hub

from ..files import first_line, some

log = logging.getLogger(__name__)
_ON_HUB = re.compile(r"(?:hf\.co/|huggingface\.co/)?([\w.-]+/[\w.-]+):([\w./-]+)")
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_NO_MODEL = re.compile(r"mmproj|imatrix|^mtp-", re.IGNORECASE)  # files that lie beside a model's
_found: dict[tuple[Any, ...], list[Path]] = {}  # a command opens its checkpoint several times


def is_gguf(name: str) -> bool:
    """Any file is taken for one, since Ollama's have no extension."""
    if os.path.isdir(name):
        return False
    return os.path.isfile(name) or name.lower().endswith(".gguf") or bool(_ON_HUB.fullmatch(name))


def paths_of(name: str, hub: dict[str, Any]) -> list[Path]:
    """Its parts, in order. Of a repository, only those download."""
    if not os.path.exists(name) and (found := _ON_HUB.fullmatch(name)):
        key = (name, *(hub.get(each) for each in ("revision", "subfolder", "cache_dir")))
        if key not in _found or hub.get("force_download") or not all(map(Path.exists, _found[key])):
            _found[key] = _downloaded(found[1], found[2], hub)
        return _found[key]
    path = Path(os.path.abspath(name))
    if not _PART.search(path.name) and _PART.search(path.resolve().name):  # a link to one part
        path = path.resolve()
    paths = [path.with_name(each) for each in _parts(path.name)]
    for each in paths:
        if not each.is_file():
            cause = "there is no such file" if each == path else f"its part {each.name} is missing"
            raise ValueError(f"{name} is no checkpoint: {cause}")
    return paths


def hint(name: str) -> str:
    """For a folder or repository that has no config.json."""
    if os.path.isdir(name):
        files = _models(each.name for each in Path(name).iterdir())
        return f"To load a GGUF, name its file: {some(files)}" if files else ""
    if ":" in name:
        return "To load one of Ollama's models, name its file, which `ollama show --modelfile` prints"
    return f"To load a GGUF, add its quantisation, as in {name}:Q4_K_M" if "gguf" in name.lower() else ""


def _parts(file: str) -> list[str]:
    if (found := _PART.search(file)) is None:
        return [file]
    return [_PART.sub(f"-{number:05}-of-{found[2]}", file) for number in range(1, max(int(found[2]), 1) + 1)]


def _models(files: Iterable[str]) -> list[str]:
    """The first part of each GGUF that holds a model."""
    own = (x for x in files if x.lower().endswith(".gguf") and not _NO_MODEL.search(posixpath.basename(x)))
    return sorted({_parts(each)[0] for each in own})


def _chosen(repository: str, wanted: str, files: Iterable[str]) -> str:
    """Beside a plain Q4_K_M, a maker's variant such as UD-Q4_K_M must be asked for by that name."""
    models = _models(files)
    ending = re.compile(rf"(^|[-._/]){re.escape(wanted.removesuffix('.gguf'))}\.gguf$", re.IGNORECASE)
    found = [each for each in models if ending.search(each) or ending.search(_PART.sub("", each))]
    found = [each for each in found if "-ud-" not in each.lower()] or found
    # Some repositories have a file both whole and split.
    found = [each for each in found if not _PART.search(each)] or found
    if len(found) == 1:
        return found[0]
    if found:
        raise ValueError(f"{repository} has several files for {wanted}: put {some(found, 9)} after the colon")
    raise ValueError(f"{repository} has no GGUF for {wanted}" + f". It has {some(models, 30)}" * bool(models))


def _downloaded(repository: str, wanted: str, hub: dict[str, Any]) -> list[Path]:
    options = {name: x for name, x in hub.items() if name not in ("subfolder", "proxies")}
    files, is_online = _listing(repository, options)
    folder = posixpath.join(hub.get("subfolder", ""), "")
    paths = []
    for file in _parts(_chosen(repository, wanted, (each for each in files if each.startswith(folder)))):
        place = {name: options[name] for name in ("revision", "cache_dir") if name in options}
        if is_online and not huggingface_hub.try_to_load_from_cache(repository, file, **place):
            log.info("downloading %s from %s", file, repository)
        try:
            given = options if is_online else options | {"local_files_only": True}
            paths.append(Path(huggingface_hub.hf_hub_download(repository, file, **given)))
        except Exception as error:  # each HTTP client has errors of its own
            raise ValueError(f"{file} of {repository} does not download: {first_line(error)}") from error
    return paths


def _listing(repository: str, options: dict[str, Any]) -> tuple[list[str], bool]:
    """The repository's files, and whether the hub has listed them. Otherwise they are those in the cache."""
    cause = "local_files_only is set"
    if not options.get("local_files_only"):
        try:
            own = {name: options[name] for name in ("revision", "token") if name in options}
            return huggingface_hub.list_repo_files(repository, **own), True
        except Exception as error:  # as above
            cause = first_line(error)
    try:
        cached: dict[str, Any] = options | {
            "local_files_only": True,
            "force_download": False,
            "allow_patterns": [],
        }
        folder = Path(huggingface_hub.snapshot_download(repository, **cached))
    except Exception as error:
        raise ValueError(
            f"{repository} is no reachable hub model, and is not in the cache: {cause}"
        ) from error
    return [each.relative_to(folder).as_posix() for each in folder.rglob("*") if each.is_file()], False
