"""A GGUF as a checkpoint's `Files`. Every tensor can be read as floats, and a quantised one as blocks too."""

import math
from pathlib import Path
from typing import Any

from torch import Tensor

from ..files import Files, first_line
from ..tensors import DTYPES, Stored
from . import fused, tokenizer
from .configs import ARCHITECTURES, settings_of
from .finding import paths_of
from .header import header_of
from .views import FLOAT_KINDS, views_of

_SAMPLING = {
    "temp": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class Gguf(Files):
    def __init__(self, name: str, hub: dict[str, Any]) -> None:
        self.name, self._paths = name, paths_of(name, hub)
        self.source, header = str(self._paths[0]), header_of(self._paths, name)
        self.folder = self._paths[0].parent
        self._metadata = metadata = header.metadata
        if (kind := metadata.get("general.type", "model")) != "model":
            raise ValueError(f"{name} is a GGUF of the type {kind!r}, not a model")
        if not isinstance(own := metadata.get("general.architecture"), str) or own not in ARCHITECTURES:
            raise ValueError(
                f"{name} has the architecture {own!r}, but only these are read from a GGUF: "
                + ", ".join(ARCHITECTURES)
            )
        try:
            header = fused.apart(header)
            self.settings = settings_of(header)
            self.views = views_of(header.tensors, self.settings)
        except KeyError as error:
            raise ValueError(f"{name} is incomplete: it lacks {error.args[0]}") from error
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise ValueError(f"{name} is a {own} file that cannot be read: {first_line(error)}") from error
        self.has_blocks = any(each.kind not in FLOAT_KINDS for each in header.tensors.values())

    @property
    def origins(self) -> list[str]:
        named = (self._metadata.get(f"general.{key}") for key in ("name", "base_model.0.repo_url"))
        return [self.name.partition(":")[0], self._paths[0].name, *(x for x in named if isinstance(x, str))]

    def generation_settings(self) -> dict[str, Any]:
        """The converter keeps the original's sampling settings, but not its `do_sample`."""
        found = (
            (ours, self._metadata.get(f"general.sampling.{theirs}")) for theirs, ours in _SAMPLING.items()
        )
        sampling = {name: round(value, 6) for name, value in found if isinstance(value, int | float)}
        samples = sampling.get("temperature", 1) > 0 and bool(sampling.keys() - {"repetition_penalty"})
        kept = (
            sampling | {"do_sample": True}
            if samples
            else {x: sampling[x] for x in sampling.keys() & {"repetition_penalty"}}
        )
        ids = {name: self.settings[name] for name in ("bos_token_id", "pad_token_id")}
        return kept | ids | {"eos_token_id": self._of_tokenizer(tokenizer.end_ids) or None}

    def tokenizer(self) -> Any:
        return self._of_tokenizer(tokenizer.tokenizer_of)

    def stored_tensors(self, prefix: str = "") -> dict[str, Stored]:
        """Each is described as float32, and its offset counts from its own start."""
        file = self._paths[0].name
        return {
            name: Stored(file, x.shape, "F32") for name, x in self.views.items() if name.startswith(prefix)
        }

    def read(self, name: str, stored: Stored, *part: slice) -> Tensor:
        view, shape = self.views[name], stored.shape
        if len(shape) == 1:
            return view.floats(slice(0, 1))[0][part]
        first, last, _ = (part[0] if part else slice(None)).indices(shape[0])
        each, start = math.prod(shape[1:-1]), stored.offset // (shape[-1] * DTYPES[stored.kind].itemsize)
        rows = view.floats(slice(start + first * each, start + last * each))
        return rows.view(last - first, *shape[1:])[(slice(None), *part[1:])]

    def paths(self) -> list[Path]:
        return self._paths

    def _of_tokenizer(self, function: Any) -> Any:
        try:
            return function(self._paths[0], self._metadata)
        except Exception as error:  # the tokenizers library raises plain Exceptions
            raise ValueError(f"the tokenizer of {self.name} does not load: {first_line(error)}") from error
