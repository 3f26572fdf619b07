"""A checkpoint as transformers saves it, in a folder or on the hub.

Only safetensors are read, but for a trained drafter that has none, whose `pytorch_model.bin` is read with
`weights_only=True`.
"""

import json
import os
import posixpath
import warnings
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from safetensors import SafetensorError
from transformers.integrations.mistral import convert_tekken_tokenizer
from transformers.utils import cached_file

from ... import compat
from . import tensors
from .files import Files, Named, first_line, some
from .tensors import Stored

_WEIGHTS, _INDEX, _PICKLE = "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"
CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG = "config.json", "generation_config.json", "adapter_config.json"
EMBEDDING_SCALES = "embeddings.scales"  # safetensors that we save, under a name that other runtimes pass over
ASSISTANT_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")
# Beside the weights, all that can change an answer.
_FILES = (
    CONFIG, GENERATION_CONFIG, "tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json",
    "vocab.txt", "merges.txt", "added_tokens.json", "special_tokens_map.json", "chat_template.jinja",
)  # fmt: skip
_KINDS = {dtype: kind for kind, dtype in tensors.DTYPES.items()}
_DRAFTER_FIELDS = ("dflash_config", "speculators_model_type", "draft_vocab_size", "target_layer_ids")


class Repository(Named):
    """A folder, or a hub repository whose files download as they are asked for."""

    def __init__(self, name: str, entry: str, hub: dict[str, Any]) -> None:
        """It must have the JSON file `entry`."""
        if (name.startswith(".") or os.path.isabs(name)) and not os.path.isdir(name):
            raise ValueError(f"{name} is no checkpoint folder: there is no such folder")
        try:
            path = Path(cached_file(name, entry, **hub) or Path(name, hub.get("subfolder", ""), entry))
            self.entry = json.loads(path.read_text(encoding="utf-8"))
        except OSError as error:
            raise ValueError(
                f"{name} is no checkpoint folder or reachable hub model: {entry}: {first_line(error)}"
            ) from error
        except ValueError as error:
            raise ValueError(f"{name} is no checkpoint: its {entry} is not JSON: {error}") from error
        if not isinstance(self.entry, dict):
            raise ValueError(f"{name} is not a checkpoint: its {entry} holds no JSON object")
        self.name, self.folder, self.hub, self._fetched = name, path.parent, hub, {entry}
        # With hub arguments it is the local folder, so the model's tokenizer can be found later without
        # them, and the model keeps no token.
        self.source = str(self.folder) if hub else name
        for file in _FILES:  # transformers skips some that do not parse, and does not name the others
            if file.endswith(".json") and self.has(file):
                self.read_json(file)

    def has(self, file: str) -> bool:
        """Downloads the file if need be. A broken link counts: it is a lost file, not an absent one."""
        if file not in self._fetched:
            compat.optional_file(self.name, file, **self.hub)
            self._fetched.add(file)
        return os.path.lexists(self.folder / file)

    def read_json(self, file: str) -> dict[str, Any]:
        try:
            content = json.loads((self.folder / file).read_text(encoding="utf-8"))
        except (OSError, ValueError) as error:
            raise self.damaged(file, error) from error
        if not isinstance(content, dict):
            raise self.damaged(file, "it holds no JSON object")
        return content

    def header(self, file: str) -> dict[str, Stored]:
        """Of a safetensors file."""
        try:
            self.has(file)
            return tensors.header(self.folder, file)
        except (OSError, SafetensorError) as error:
            raise ValueError(
                f"the {file} of {self.name} is missing or truncated: {first_line(error)}"
            ) from error

    def generation_settings(self) -> dict[str, Any] | None:
        return self.read_json(GENERATION_CONFIG) if self.has(GENERATION_CONFIG) else None

    def tokenizer(self, loader: Any = transformers.AutoTokenizer, **options: Any) -> Any:
        tokenizer = read_tokenizer(loader, self.name, **options, **self.hub)
        if self.has("chat_template.jinja") and tokenizer.chat_template == "":
            raise self.damaged("chat_template.jinja", "it is empty")
        self._check_merges(tokenizer.get_added_vocab())
        return tokenizer

    def small_files(self) -> list[Path]:
        """Those that can change an answer, beside the weights."""
        return [self.folder / file for file in _FILES if self.has(file)]

    def _check_merges(self, added_tokens: Iterable[str]) -> None:
        """A byte-level merges.txt that is cut at a line still loads, and then splits text differently."""
        if (self.folder / "tokenizer.json").exists() or not (self.folder / "vocab.json").exists():
            return
        vocab = self.read_json("vocab.json")
        if "Ġ" not in vocab:  # the byte-level space
            return
        # The last token that two others spell comes from the last merge, which any cut loses.
        newest_first = sorted(vocab.keys() - set(added_tokens), key=vocab.__getitem__, reverse=True)
        joined = (t for t in newest_first if any(t[:i] in vocab and t[i:] in vocab for i in range(1, len(t))))
        merges = self.folder / "merges.txt"
        made = merges.read_text(encoding="utf-8").replace(" ", "").splitlines() if merges.exists() else []
        if (last := next(joined, None)) is not None and last not in made:
            raise self.damaged("merges.txt", f"it is missing or truncated: no merge makes the token {last!r}")


class Folder(Repository, Files):
    is_stock = True

    def __init__(self, name: str, hub: dict[str, Any]) -> None:
        super().__init__(name, CONFIG, hub)
        self.settings = settings = self.entry
        if "speculators_model_type" in settings:
            settings["model_type"] = "speculators"  # that wrapper saves none
        if not isinstance(settings.get("model_type"), str):
            named = settings.get("architectures")
            hint = f", and its architectures, {named}, are unknown" if named else ""
            raise ValueError(f"{name} is not a checkpoint: its config.json names no model_type{hint}")

    @property
    def template_file(self) -> str:
        return "chat_template.jinja" if self.has("chat_template.jinja") else "tokenizer_config.json"

    @property
    def is_pickled(self) -> bool:
        """EAGLE-3's authors publish no safetensors, so a trained drafter's weights may be a pickle."""
        return is_trained_drafter(self.settings) and self._entry_file() is None and self.has(_PICKLE)

    def config(self) -> Any:
        return transformers.AutoConfig.from_pretrained(self.source, trust_remote_code=False)

    def stored_tensors(self, prefix: str = "") -> dict[str, Stored]:
        stored: dict[str, Stored] = {}
        for file in self._weight_files(prefix):
            names = self._pickled_tensors() if file == _PICKLE else self.header(file)
            if twice := names.keys() & stored.keys():
                raise self.damaged(file, f"another shard holds {some(twice)} too")
            stored |= {name: each for name, each in names.items() if name.startswith(prefix)}
        read = {each.file for each in stored.values()}
        if not prefix and (unread := {x.name for x in self.folder.glob("model-*-of-*.safetensors")} - read):
            warnings.warn(
                f"{self.name} has spare weights: reading {some(read)}, not {some(unread)}", stacklevel=2
            )
        return stored

    def names(self) -> Collection[str]:
        """There are none if the files are amiss, since loading will name the cause."""
        try:
            if self.has(_INDEX):
                return [name for name, file in self._shards(_INDEX).items() if file.endswith(".safetensors")]
            if (self.folder / _WEIGHTS).exists():
                return self.header(_WEIGHTS).keys()
            if os.path.isdir(self.name) or self.hub.get("local_files_only"):
                return ()
            own = {name: self.hub[name] for name in ("revision", "token") if name in self.hub}
            file = posixpath.join(self.hub.get("subfolder", ""), _WEIGHTS)
            return huggingface_hub.parse_safetensors_file_metadata(self.name, file, **own).tensors.keys()
        except Exception:  # each HTTP client has errors of its own
            return ()

    def read(self, name: str, stored: Stored, *part: slice) -> torch.Tensor:
        if stored.file == _PICKLE:
            return self._unpickled()[name][part].clone()
        if stored.kind not in tensors.DTYPES:
            raise self.damaged(stored.file, f"it stores {name} as {stored.kind}, which is not read")
        return tensors.read(self.folder, stored, *part)

    def paths(self) -> list[Path]:
        weights = sorted({each.file for each in self.stored_tensors().values()})
        return [*self.small_files(), *(self.folder / file for file in weights)]

    def _entry_file(self) -> Any:
        return self.settings.get("transformers_weights") or next(filter(self.has, (_WEIGHTS, _INDEX)), None)

    def _shards(self, index: str) -> dict[str, str]:
        """Each tensor's file."""
        if not isinstance(
            shards := (self.read_json(index) if self.has(index) else {}).get("weight_map"), dict
        ):
            raise self.damaged(index, "it needs a weight_map")
        return {name: str(file) for name, file in shards.items()}

    def _weight_files(self, prefix: str) -> list[str]:
        # `use_safetensors` is not enough: an adapter, the config or an index can each point to a pickle.
        if self.has(ADAPTER_CONFIG):
            raise ValueError(f"{self.name} holds a PEFT adapter, so it cannot be the base of another")
        if (
            entry := self._entry_file()
        ) is None:  # transformers says so, unless the hub has converted the pickle
            return [_PICKLE] if self.is_pickled else []
        files = [str(entry)]
        if files[0].endswith(".safetensors.index.json"):
            files = sorted({file for name, file in self._shards(entry).items() if name.startswith(prefix)})
        if others := [file for file in files if not file.endswith(".safetensors")]:
            raise ValueError(f"{self.name} names {some(others)} as weights, but only safetensors are read")
        return files + [EMBEDDING_SCALES] * (
            "quantization_config" in self.settings and self.has(EMBEDDING_SCALES)
        )

    def _pickled_tensors(self) -> dict[str, Stored]:
        found = self._unpickled().items()
        return {key: Stored(_PICKLE, tuple(x.shape), _KINDS.get(x.dtype, str(x.dtype))) for key, x in found}

    def _unpickled(self) -> dict[str, torch.Tensor]:
        try:
            found = torch.load(self.folder / _PICKLE, "cpu", weights_only=True, mmap=True)
        except Exception:  # torch's message would advise loading it unsafely
            found = None
        if not isinstance(found, dict) or not all(
            isinstance(key, str) and torch.is_tensor(x) for key, x in found.items()
        ):
            raise self.damaged(_PICKLE, "it is truncated, or holds something other than named tensors")
        return found


def is_trained_drafter(settings: dict[str, Any]) -> bool:
    return settings["model_type"] in ASSISTANT_TYPES or any(name in settings for name in _DRAFTER_FIELDS)


def read_tokenizer(loader: Any, name: str, **options: Any) -> Any:
    if loader is transformers.AutoTokenizer:
        # Or else a tekken.json brings mistral-common's class, which has no added tokens and no template.
        options["mistral_format"] = False
    try:
        tokenizer = loader.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise ValueError(
            f"the tokenizer of {name} is missing or does not load: {first_line(error)}"
        ) from error
    file = getattr(tokenizer, "vocab_file", None) or ""
    if os.path.basename(file) == "tekken.json" and tokenizer.bos_token is None:  # no other tokenizer file
        tokenizer = convert_tekken_tokenizer(file)
        tokenizer.add_bos_token = True
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers makes an empty one from no files
        raise ValueError(f"{name} has no tokenizer files")
    return tokenizer
