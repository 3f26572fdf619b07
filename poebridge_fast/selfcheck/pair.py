"""Which way a pair would run, and whether it fits, from its configs and tokenizers alone."""

import math
from typing import Any

import torch

from .. import devices, presets
from ..models.drafters.base import BY_DRAFTER
from ..models.drafters.loading import drafter_from
from ..models.drafters.lookup import LOOKUP
from ..models.integrity import Checkpoint
from ..models.loading import Dtype, target_from
from ..models.pair import Pair
from ..models.quantized import QuantizedModule, parameter_count
from ..models.route import Route, read
from ..models.stored_weights import is_widened, loaded_bytes
from ..models.vocabulary import Vocabulary, end_ids

LEAST_RATIO = 6  # of the parameters, at which a causal drafter is worth suggesting
_META = torch.device("meta")


def describe(
    draft_name: str | None, target_name: str, device: torch.device, dtype: Dtype, captures: bool
) -> tuple[list[tuple[str, str]], bool]:
    """Lines of topic and text, and whether the weights fit. A pair that cannot run raises."""
    model, tokenizer = target_from(Checkpoint(presets.target_path(target_name)), _META, dtype)
    if draft_name is None:
        return _describe_alone(model, target_name, device, captures)
    draft = drafter_from(Checkpoint(presets.draft_path(draft_name)), _META, dtype)
    draft.check(model)
    vocabulary = Vocabulary.of(model, tokenizer)
    pair = Pair(model, draft, vocabulary, end_ids(model, tokenizer))
    sizes = [parameter_count(each) for each in (model, draft)]

    drafter_captures = captures and (not draft.spec.reads_target or pair.target_route.own_forward is None)
    lines = [
        *_target_lines(model, pair.target_route, captures),
        ("drafter", f"{draft.kind}, {sizes[1]:,} parameters"),
        ("", _way(pair.drafter_route, drafter_captures)),
    ]
    if draft.spec.trees and not draft.spec.reads_target and sizes[1] > sizes[0]:
        lines.append(("", "it is larger than the target: are they swapped?"))
    lacking = len(set(pair.lacking) - vocabulary.unnamed)
    lines.append(("tokens", f"the drafter lacks {lacking:,} of the target's {pair.named:,}"))
    defaults = vars(draft.options(device))
    lines.append(("defaults", ", ".join(f"{name}={defaults[name] or 0}" for name in BY_DRAFTER)))
    memory, fits = _memory(model, draft, device)
    return [*lines, ("memory", memory)], fits


def _describe_alone(
    model: Any, name: str, device: torch.device, captures: bool
) -> tuple[list[tuple[str, str]], bool]:
    config = model.config.get_text_config()
    relative, size = presets.SMALL_RELATIVES.get((config.model_type, config.vocab_size), ("", math.inf))
    if name in presets.KNOWN_DRAFTERS:
        advice = (
            f"--draft {presets.KNOWN_DRAFTERS[name]} is known to suit it, and --target alone tries it first"
        )
    elif size * LEAST_RATIO <= parameter_count(model):
        advice = f"try its small relative: poebridge compare --target {name} --draft {relative}"
    else:
        advice = "no drafter is known to pay for it; docs/drafters.md says where to look"
    memory, fits = _memory(model, LOOKUP, device)
    lines = _target_lines(model, read(model).route, captures)
    return [
        *lines,
        ("drafter", "none in this check, so the lookup guesses"),
        ("suggestion", advice),
        ("memory", memory),
    ], fits


def _target_lines(model: Any, route: Route, captures: bool) -> list[tuple[str, str]]:
    return [
        ("target", f"{type(model).__name__}, {parameter_count(model):,} parameters"),
        ("", _way(route, captures)),
        *(
            ("", f"one token a round where its {s.what} past {s.length} tokens")
            for s in dict.fromkeys(route.switches)
        ),
    ]


def _way(route: Route, captures: bool) -> str:
    if route.one_token is not None:
        return f"generate()'s own steps, one token a round: {route.one_token}"
    if route.own_forward is None:
        return "the built-in decoder" + (", in CUDA graphs" if captures else "")
    path = "" if route.best_path is None else f". It takes a tree's best path alone: {route.best_path}"
    return f"its own forward: {route.own_forward}{path}"


def _memory(model: Any, draft: Any, device: torch.device) -> tuple[str, bool]:
    if any(getattr(each.config, "quantization_config", None) for each in (model, draft.model) if each):
        return "not known for a checkpoint that another library quantised", True
    weights: float = sum(loaded_bytes(each, device, each.dtype.itemsize) for each in (model, draft))
    stored = (m.format for m in model.modules() if isinstance(m, QuantizedModule))
    held = dict.fromkeys(form.name for form in stored if not is_widened(form, device))
    forms = " and ".join([*held, str(model.dtype).removeprefix("torch.")])
    needs = f"{weights / 1e9:.1f} GB of weights in {forms}"
    room, kind = devices.room(device), "free" if device.type == "cuda" else "of memory and swap"
    if device.type == "cuda":
        needs, weights = (
            f"{needs} and {presets.WORKING_BYTES / 1e9:.0f} GB to work in",
            weights + presets.WORKING_BYTES,
        )
    verdict = "it fits" if weights <= room else "it does NOT fit"
    return f"{needs}, against {room / 1e9:.1f} GB {kind}: {verdict}", weights <= room
