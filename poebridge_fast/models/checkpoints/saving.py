"""`save_pretrained` for a model that was quantised on loading, or stored so."""

import copy
import math
import os
import warnings
import weakref
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ... import checks
from ..weights.quantized import pieces_of
from . import destination, shards
from .checkpoint import Checkpoint, find_tokenizer
from .compressing import compressed, is_tied
from .files import Files, first_line
from .folder import EMBEDDING_SCALES
from .schemes import FLOATS
from .shards import Planned
from .tensors import DTYPES, Stored

BASE_MODEL = "base_model_name_or_path"  # in config.json
_HEAD = "mtp."  # the prefix of a multi-token head's tensors, which the model does not hold


class Origin(NamedTuple):
    """What saving needs of the checkpoint that a model came from. It holds no credentials."""

    folder: Path
    base_model: str | None  # the hub name of the model before any rounding
    head_source: str | None  # the checkpoint, if it has a multi-token head that suits the model

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Origin":
        files, source = checkpoint.files, checkpoint.source
        is_hub_name = not os.path.exists(name := files.origins[0]) and not checkpoint.hub.get("subfolder")
        recorded = checkpoint.settings.get(BASE_MODEL) if checkpoint.quantization else None
        source = os.path.abspath(source) if os.path.exists(source) else source
        has_head = any(each.startswith(_HEAD) for each in files.names())
        base_model = recorded or (name if is_hub_name else None)
        return cls(files.folder.absolute(), base_model, source if has_head else None)


class Saver:
    """Takes the place of one model's `save_pretrained`, whose class must stay transformers' own.

    A reference to the model would be a cycle, and `del model` would no longer free its weights. But in
    `load_target(...).save_pretrained(...)` nothing else keeps the model alive, so a shallow copy stands in.
    """

    def __init__(self, model: Any, origin: Origin) -> None:
        self.__setstate__((model, copy.copy(model), origin))

    def __getstate__(self) -> tuple[Any, Any, Origin]:
        return self._model() or self._stand_in, self._stand_in, self._origin

    def __setstate__(self, state: tuple[Any, Any, Origin]) -> None:
        model, self._stand_in, self._origin = state
        self._model = weakref.ref(model)

    def __call__(
        self,
        save_directory: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        max_shard_size: int | str = "5GB",
        tokenizer: Any = None,
        safe_serialization: bool = True,
    ) -> None:
        """Write a whole checkpoint of compressed-tensors, which `load_target` reads back to the same bits.

        The folder must be new or empty. With `overwrite` it may hold another checkpoint, and nothing else.
        `tokenizer` is by default the one that the model was loaded with.
        """
        checks.choice("safe_serialization", safe_serialization, (True,))
        checks.choice("overwrite", overwrite, (False, True))
        if not isinstance(max_shard_size, str):
            checks.integer("max_shard_size", max_shard_size, 1)
        model, origin = self._model() or self._stand_in, self._origin
        planned, embedding_scales, quantization = compressed(model)
        with destination.staged(Path(save_directory), origin.folder, overwrite) as folder:
            if tokenizer is None and (tokenizer := find_tokenizer(model)) is None:
                raise ValueError(f"the tokenizer of {model.name_or_path} is not found: pass it as tokenizer=")
            if (head := _head(origin)) and quantization:
                quantization["ignore"].append(r"re:mtp\.")
            _config(model, origin, quantization).save_pretrained(folder)
            # Its `save_pretrained` refuses settings that published checkpoints have.
            model.generation_config.to_json_file(
                folder / "generation_config.json", keys_to_pop=["compile_config"]
            )
            tokenizer.save_pretrained(folder)
            shards.write(folder, planned | head, max_shard_size)
            if embedding_scales:
                shards.write_file(folder / EMBEDDING_SCALES, embedding_scales)


def _config(model: Any, origin: Origin, quantization: dict[str, Any] | None) -> Any:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.tie_word_embeddings = is_tied(model)
    vars(config).pop("auto_map", None)  # no code is saved
    for name, value in ((BASE_MODEL, origin.base_model), ("quantization_config", quantization)):
        if value is not None:
            setattr(config, name, value)
    return config


def _head(origin: Origin) -> dict[str, Planned]:
    """The multi-token head's tensors, copied from the checkpoint."""
    if origin.head_source is None:
        return {}
    try:
        files = Checkpoint(origin.head_source).files
        found = files.stored_tensors(_HEAD)
    except ValueError as error:
        cause = f"its file can no longer be read ({first_line(error)})"
    else:
        if found and all(x.kind in FLOATS for x in found.values()):
            return {
                name: Planned(DTYPES[x.kind], x.shape, partial(_copied, files, name, x))
                for name, x in found.items()
            }
        cause = "it is stored quantised" if found else "its file can no longer be read"
    warnings.warn(f"the multi-token head (mtp.*) is not saved, since {cause}", stacklevel=3)
    return {}


def _copied(files: Files, name: str, stored: Stored) -> Iterator[Tensor]:
    rows = pieces_of(stored.shape[0], math.prod(stored.shape[1:]))
    return (files.read(name, stored, each) for each in rows)
