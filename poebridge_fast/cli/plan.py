"""From the flags to a `Plan`: a pair, its places and its settings."""

import argparse
import hashlib
import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .. import compat, presets
from ..answering.loaded_pair import Placed
from ..answering.plan import Plan
from ..answering.settings import NAMES, Settings
from ..config import OPTIONS, Options
from ..models.checkpoints.checkpoint import Checkpoint
from . import arguments, downloads, drafter_choice, placement, terminal, torchrun
from .drafter_choice import DrafterConfig


def plan_of(
    args: argparse.Namespace,
    defaults: dict[str, Any] | None = None,
    budget: int = presets.BUDGET["max_new_tokens"],
    keeps_thinking: bool | None = None,
) -> Plan:
    """`defaults` lie over the pair's own. `budget` is `max_new_tokens`, for a target that has none.

    A drafter that is trained without thinking turns it off, unless the plan `keeps_thinking`. By default one
    that nobody asked for keeps it, since such a drafter must not change the answer.
    """
    terminal.quiet_libraries()
    chat_template = _chat_template(args)
    (draft, target), drafter = _placed(args)
    thinks = drafter.spec.drafts_thoughts or (
        args.draft is None if keeps_thinking is None else keeps_thinking
    )
    sampling = _own_sampling(target) if drafter.spec.trees else presets.SAMPLING
    over = presets.settings(draft.name, target.name) | (defaults or {})
    over = {"do_sample": None} | over if "temperature" in over else over
    given: dict[str, Any] = {"max_new_tokens": budget} | sampling | over
    options = {name: x for name, x in (given | arguments.given(args, OPTIONS)).items() if name not in NAMES}
    settings = Settings(**{name: x for name, x in given.items() if name in NAMES})
    provenance = _provenance(args, draft, target, drafter, options)
    provenance["settings"] |= {"keeps_thinking": True} if thinks and not drafter.spec.drafts_thoughts else {}
    if isinstance(chat_template, str):
        provenance["settings"]["chat_template_file"] = os.path.abspath(args.chat_template)
        provenance["settings"]["chat_template_sha256"] = hashlib.sha256(chat_template.encode()).hexdigest()
    return Plan(draft, target, options, settings, arguments.settings(args), chat_template, thinks, provenance)


def _chat_template(args: argparse.Namespace) -> bool | str:
    """A JSON file, such as a tokenizer's config, has it as "chat_template"."""
    if args.chat_template is None:
        return not args.no_chat_template
    if args.no_chat_template:
        raise ValueError("--chat-template and --no-chat-template contradict each other: keep one")
    try:
        text = (path := Path(args.chat_template)).read_text(encoding="utf-8-sig")
        template = json.loads(text)["chat_template"] if path.suffix == ".json" else text
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = 'it has no "chat_template"' if isinstance(error, KeyError | TypeError) else error
        raise ValueError(f"--chat-template {args.chat_template} cannot be read: {cause}") from error
    if not (isinstance(template, str) and template.strip()):
        raise ValueError(f"--chat-template {args.chat_template} does not hold one template")
    return template


def _placed(args: argparse.Namespace) -> tuple[placement.Choice, DrafterConfig]:
    """It says what it has chosen for the user, and what must download."""
    draft, drafter, placed, rank = args.draft, None, None, torchrun.local_rank()
    if draft is None and args.target is not None:
        draft, drafter, placed = drafter_choice.choose(args, args.target)
    names = None if args.target is None else (draft, args.target)
    if placed is None:
        placed = placement.place(args, names, rank, torchrun.local_world_size())
    else:
        placement.note_unused_gpu(args, rank)
    chosen = tuple(each.name for each in placed)
    if names is None:
        why = "" if chosen == presets.PAPER else "; the paper's pair needs a 40 GB GPU, or two of 24 GB"
        terminal.note(f"using {chosen[0]} with {chosen[1]}{why}")
    if rank == 0 and (notice := downloads.notice(chosen)):
        terminal.note(notice)
    return placed, drafter or DrafterConfig.named(*chosen)


def _provenance(
    args: argparse.Namespace, draft: Placed, target: Placed, drafter: DrafterConfig, options: dict[str, Any]
) -> dict[str, dict[str, Any]]:
    """Defaults are spelt out."""
    default_format = drafter.spec.default_format(draft.device) if drafter.is_quantizable else None
    formats = {"quantize": args.quantize, "draft_quantize": args.draft_quantize or default_format}
    settings = asdict(Options()) | options | drafter.defaults((draft.device, target.device), options)
    settings |= {"dtype": args.dtype or "auto", "draft_dtype": args.draft_dtype or args.dtype or "auto"}
    settings |= {name: None if form == "none" else form for name, form in formats.items()}
    bundled = (presets.TOY, presets.TOY_BLOCK, presets.NO_DRAFTER)
    models = {
        role: os.path.abspath(name) if name not in bundled and os.path.exists(name) else name
        for role, name in (("draft", draft.name), ("target", target.name), ("adapter", target.adapter))
        if name is not None
    }
    return {"models": models, "settings": settings | {"chat_template": not args.no_chat_template}}


def _own_sampling(target: Placed) -> dict[str, Any]:
    """What generate() would use for this target."""
    checkpoint = Checkpoint(presets.target_path(target.name), target.adapter)
    stored = checkpoint.settings if (found := checkpoint.generation_settings()) is None else found
    own = (
        {"min_p": 0.0} | compat.GENERATION_DEFAULTS | {name: x for name, x in stored.items() if x is not None}
    )
    found = {name: own[name] for name in (*presets.SAMPLING, "max_new_tokens") if own.get(name) is not None}
    samples = own["do_sample"] and own["temperature"] > 0
    return found if samples else found | {"do_sample": False, "temperature": own["temperature"] or 1.0}
