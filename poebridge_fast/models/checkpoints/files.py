"""What a `Checkpoint` needs of its files, in any format. Tensors have transformers' names and order."""

import copy
import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from .tensors import Stored

OTHER_MODALITY = re.compile(
    r"(^|\.)(vision_\w+|visual|audio_\w+|embed_vision|embed_audio|multi_modal_projector)\."
)


class Named:
    name: str  # as the user gave it

    def damaged(self, part: str, cause: str | Exception) -> ValueError:
        reason = cause if isinstance(cause, str) else first_line(cause)
        return ValueError(f"the {part} of {self.name} is damaged: {reason}")


class Files(Named, ABC):
    source: str  # what the model calls itself, and what its tokenizer can be found by later
    folder: Path  # where the weights lie
    settings: dict[str, Any]  # as in a config.json
    is_stock = False  # transformers can load `source` by itself
    has_blocks = False  # some tensors are quantised, though `read` gives floats

    @property
    def origins(self) -> list[str]:
        """Names that may tell which model it was made from."""
        named = (self.settings.get(each) for each in ("base_model_name_or_path", "_name_or_path"))
        return [self.name, *(each for each in named if isinstance(each, str))]

    @property
    def template_file(self) -> str:
        """What an error calls the place of its chat template."""
        return "tokenizer"

    def config(self) -> Any:
        """A new one."""
        config = transformers.AutoConfig.for_model(**copy.deepcopy(self.settings))
        config.name_or_path = self.source
        return config

    @abstractmethod
    def generation_settings(self) -> dict[str, Any] | None:
        """As in a generation_config.json, if it has any."""

    @abstractmethod
    def tokenizer(self) -> Any: ...

    @abstractmethod
    def stored_tensors(self, prefix: str = "") -> dict[str, Stored]:
        """Those whose names begin so. Only their files download."""

    def names(self) -> Collection[str]:
        """Of its tensors, as far as can be told without downloading them."""
        return self.stored_tensors().keys()

    @abstractmethod
    def read(self, name: str, stored: Stored, *part: slice) -> Tensor:
        """A copy of the tensor, or of a slice of each of its first axes."""

    @abstractmethod
    def paths(self) -> list[Path]:
        """All the files that can change an answer."""


def digest(paths: Iterable[Path]) -> str:
    """A SHA-256 of the files' content, whatever their names."""
    whole = hashlib.sha256()
    for path in paths:
        with open(path, "rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def some(names: Iterable[str], shown: int = 3) -> str:
    names = sorted(names)
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
