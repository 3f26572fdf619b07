"""The arguments of `from_pretrained` that say where a checkpoint's files come from."""

import os
import re
from collections.abc import Mapping
from typing import Any, TypedDict


class HubArguments(TypedDict, total=False):
    revision: str | None
    subfolder: str | None
    token: str | bool | None
    cache_dir: str | os.PathLike[str] | None
    local_files_only: bool
    force_download: bool
    proxies: dict[str, str] | None


def checked(arguments: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The arguments that are set, for the checkpoint `name`."""
    if unknown := sorted(arguments.keys() - HubArguments.__annotations__.keys()):
        raise TypeError(
            f"unexpected keyword argument {unknown[0]!r}: of from_pretrained's arguments, the loaders take "
            f"dtype, {', '.join(HubArguments.__annotations__)}"
        )
    token = arguments.get("token")
    # An HTTP client that rejects a header quotes it in its error.
    if not (token is None or isinstance(token, bool) or (isinstance(token, str) and _is_plain(token))):
        raise ValueError("token must be True, False, or a string of ASCII without spaces or line breaks")
    if arguments.get("revision") and os.path.isdir(name):
        raise ValueError(f"revision={arguments['revision']!r} is for a hub model, but {name} is a folder")
    # token=False keeps the saved login from being sent.
    return {key: value for key, value in arguments.items() if value or (key == "token" and value is False)}


def _is_plain(token: str) -> bool:
    return re.fullmatch(r"[!-~]*", token) is not None
