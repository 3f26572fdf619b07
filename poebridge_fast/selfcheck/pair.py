"""Which way a pair would run, and whether it fits, from its configs and tokenizers alone."""

import math
from typing import Any

import torch

from .. import devices, presets
from ..models.checkpoints.checkpoint import Checkpoint
from ..models.checkpoints.loading import Dtype, format_named, target_format, target_from
from ..models.checkpoints.stored_weights import is_widened
from ..models.drafters.base import BY_DRAFTER
from ..models.drafters.known import offered_for
from ..models.drafters.loading import drafter_at, drafter_from
from ..models.fallback.route import Route, read
from ..models.memory import META, Footprint, allowance
from ..models.pair import Pair, swap_doubt
from ..models.vocabulary import Vocabulary, end_ids
from ..models.weights.modules import QuantizedModule, parameter_count

LEAST_RATIO = 6  # of the parameters, at which a causal drafter is worth suggesting


def describe(
    draft_name: str | None,
    target_name: str,
    device: torch.device,
    dtype: Dtype,
    captures: bool,
    quantize: str | None = None,
    draft_quantize: str | None = None,
    adapter: str | None = None,
) -> tuple[list[tuple[str, str]], bool]:
    """Lines of topic and text, and whether the weights fit. A pair that cannot run raises."""
    checkpoint = Checkpoint(presets.target_path(target_name), adapter)
    model, tokenizer = target_from(checkpoint, META, dtype, target_format(quantize, device))
    target = Footprint.of(model, checkpoint), quantize
    if draft_name is None:
        memory, fits = _memory(device, dtype, target)
        return [*_describe_alone(model, target_name, captures), ("memory", memory)], fits
    checkpoint = drafter_at(draft_name, target_name)
    draft = drafter_from(checkpoint, META, dtype, format_named(draft_quantize, device))
    draft.check(model)
    vocabulary = Vocabulary.of(model, tokenizer)
    pair = Pair(model, draft, vocabulary, end_ids(model, tokenizer))

    drafter_captures = captures and (not draft.spec.reads_target or pair.target_route.own_forward is None)
    lines = [
        *_target_lines(model, pair.target_route, captures),
        ("drafter", f"{draft.kind}, {parameter_count(draft):,} parameters"),
        ("", _way(pair.drafter_route, drafter_captures)),
    ]
    if doubt := swap_doubt(model, draft):
        lines.append(("", doubt))
    lacking = len(set(pair.lacking) - vocabulary.unnamed)
    lines.append(("tokens", f"the drafter lacks {lacking:,} of the target's {pair.named:,}"))
    defaults = vars(draft.options(device))
    lines.append(("defaults", ", ".join(f"{name}={defaults[name] or 0}" for name in BY_DRAFTER)))
    memory, fits = _memory(
        device, dtype, target, (Footprint.of(draft.model, checkpoint, draft.spec), draft_quantize)
    )
    return [*lines, ("memory", memory)], fits


def _describe_alone(model: Any, name: str, captures: bool) -> list[tuple[str, str]]:
    config = model.config.get_text_config()
    relative, size = presets.SMALL_RELATIVES.get((config.model_type, config.vocab_size), ("", math.inf))
    if (offered := next(offered_for(name), None)) == name:
        advice = f"--target alone takes its own multi-token head, as --draft {name} does"
    elif offered is not None:
        advice = f"--draft {offered} is known to suit it, and --target alone tries it first"
    elif size * LEAST_RATIO <= parameter_count(model):
        advice = f"try its small relative: poebridge compare --target {name} --draft {relative}"
    else:
        advice = "no drafter is known to pay for it; docs/drafters.md says where to look"
    lines = _target_lines(model, read(model).route, captures)
    return [
        *lines,
        ("drafter", "none in this check, so the lookup guesses"),
        ("suggestion", advice),
    ]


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


def _memory(
    device: torch.device, dtype: Dtype, *models: tuple[Footprint | None, str | None]
) -> tuple[str, bool]:
    """Each model comes with its `quantize`, and the target is the first."""
    known = [(size, quantize) for size, quantize in models if size is not None]
    if len(known) < len(models):
        return "not known for a checkpoint that another library quantised", True
    weights = sum(size.weight_bytes(device, dtype, quantize) for size, quantize in known)
    target, quantize = known[0]
    stored = (m.format for m in target.model.modules() if isinstance(m, QuantizedModule))
    held = [target.format_on(device, quantize), *(form for form in stored if not is_widened(form, device))]
    is_named = target.names_dtype or isinstance(dtype, torch.dtype)
    floats = str(target.model.dtype).removeprefix("torch.") if is_named else "what is taken for 16 bits"
    forms = [*dict.fromkeys(form.name for form in held if form), floats]
    needs = f"{weights / 1e9:.1f} GB of weights in {' and '.join(forms)}"
    if extra := allowance(device):
        needs += f" and {extra / 1e9:.0f} GB to work in"
    room, kind = devices.room(device), "free" if device.type == "cuda" else "of memory and swap"
    fits = weights + extra <= room
    return f"{needs}, against {room / 1e9:.1f} GB {kind}: it {'fits' if fits else 'does NOT fit'}", fits
