"""Which way a pair would run, and whether it fits, from its configs and tokenizers alone."""

from typing import Any

import torch

from .. import devices
from ..models.drafters.base import BY_DRAFTER
from ..models.drafters.loading import drafter_from
from ..models.integrity import Checkpoint
from ..models.loading import Dtype, target_from
from ..models.pair import Pair
from ..models.route import Route
from ..models.vocabulary import Vocabulary, end_ids
from ..presets import WORKING_BYTES

_META = torch.device("meta")


def describe(
    draft_name: str, target_name: str, device: torch.device, dtype: Dtype, captures: bool
) -> tuple[list[tuple[str, str]], bool]:
    """Lines of topic and text, and whether the weights fit. A pair that cannot run raises."""
    model, tokenizer = target_from(Checkpoint(target_name), _META, dtype)
    draft = drafter_from(Checkpoint(draft_name), _META, dtype)
    draft.check(model)
    vocabulary = Vocabulary.of(model, tokenizer)
    pair = Pair(model, draft, vocabulary, end_ids(model, tokenizer))
    sizes = [sum(p.numel() for p in each.parameters()) for each in (model, draft)]

    drafter_captures = captures and (not draft.spec.reads_target or pair.target_route.own_forward is None)
    lines = [
        ("target", f"{type(model).__name__}, {sizes[0]:,} parameters"),
        ("", _way(pair.target_route, captures)),
        *(
            ("", f"one token a round where its {s.what} past {s.length} tokens")
            for s in pair.target_route.switches
        ),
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


def _way(route: Route, captures: bool) -> str:
    if route.one_token is not None:
        return f"generate()'s own steps, one token a round: {route.one_token}"
    if route.own_forward is None:
        return "the built-in decoder" + (", in CUDA graphs" if captures else "")
    path = "" if route.best_path is None else f". It takes a tree's best path alone: {route.best_path}"
    return f"its own forward: {route.own_forward}{path}"


def _memory(model: Any, draft: Any, device: torch.device) -> tuple[str, bool]:
    if any(getattr(each.config, "quantization_config", None) for each in (model, draft.model)):
        return "not known for a quantised checkpoint", True
    weights = sum(p.nbytes for each in (model, draft) for p in each.parameters())
    needs = f"{weights / 1e9:.1f} GB of weights in {str(model.dtype).removeprefix('torch.')}"
    room, kind = devices.room(device), "free" if device.type == "cuda" else "of memory and swap"
    if device.type == "cuda":
        needs, weights = f"{needs} and {WORKING_BYTES / 1e9:.0f} GB to work in", weights + WORKING_BYTES
    verdict = "it fits" if weights <= room else "it does NOT fit"
    return f"{needs}, against {room / 1e9:.1f} GB {kind}: {verdict}", weights <= room
