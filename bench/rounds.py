"""The whole round, beside its floor and plain decoding: `python -m bench.rounds`.

By default the models are Qwen3-8B with its DFlash drafter, the same with Qwen3-0.6B, and the paper's pair, at
their true shapes and with random weights. Those say nothing about acceptance, so this reports time per round
and the chunk length needed to break even. With --draft and --target it
runs real checkpoints, and also measures tokens per round and per second on a few prompts.
"""

import argparse
import statistics
import time
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch

from poebridge_fast import backends, fast_generate, load_draft_model, release
from poebridge_fast.baselines import autoregressive_generate
from poebridge_fast.engine import graphs
from poebridge_fast.engine.engine import Engine, Runtime
from poebridge_fast.engine.interfaces import DraftPlan
from poebridge_fast.engine.request import Request
from poebridge_fast.engine.runners import ProposalKey
from poebridge_fast.hf.generation import engine_kind
from poebridge_fast.models.drafters.causal import step_sizes
from poebridge_fast.models.loading import load_target
from poebridge_fast.models.pair import Pair
from poebridge_fast.models.vocabulary import Vocabulary, end_ids

from . import timing
from .models import random_pair, random_qwen3_pair
from .probes import SamplingTap, TimedGraphs
from .records import Records

PARTS = {
    DraftPlan: "drafter_pass_ms",
    ProposalKey: "drafter_head_ms",
}  # by a step's key; else the round's graph
SAMPLED: dict[str, Any] = {
    "do_sample": True,
    "temperature": 0.2,
    "top_p": 0.95,
    "top_k": 0,
    "repetition_penalty": 1.0,
}
QUESTIONS = (
    "A train covers 180 km in 2.5 hours. How far does it go in 4 hours at that speed? Show your steps.",
    "Write a Python function that returns the longest common prefix of a list of strings.",
    "Find all real x such that x^2 - 5x + 6 < 0, and explain why.",
)


@dataclass(frozen=True)
class Setting:
    prefix: int
    batch: int = 1
    lookahead: int = 256
    kv_window: int | None = None
    attention: str = "auto"
    tree_size: int = 0


FULL = (
    Setting(400),
    Setting(400, tree_size=128),
    Setting(400, lookahead=128, kv_window=16),
    Setting(400, lookahead=128, kv_window=16, tree_size=128),
    Setting(400, attention="sdpa"),
    Setting(2000),
    Setting(2000, tree_size=128),
    Setting(2000, lookahead=128, kv_window=16),
    Setting(2000, attention="sdpa"),
    Setting(400, batch=8),
    Setting(2000, batch=8),
)
TOY = (
    Setting(20, lookahead=40),
    Setting(20, batch=2, lookahead=40, kv_window=4),
    Setting(20, lookahead=40, tree_size=16),
)
TREES = (
    Setting(400, tree_size=64),
    Setting(400, tree_size=128),
    Setting(2000, tree_size=64),
    Setting(400, 8, tree_size=64),
)
# For each kind of drafter: the settings, and those of a smoke test.
SETTINGS = {
    "block": ((*TREES, Setting(400)), TOY[::2]),
    "causal": (TREES[:2], TOY[2:]),
    "masked": (FULL, TOY),
}


def _floor_ms(model: Any, head: torch.Tensor, rows: int, head_rows: int, ceilings: dict[str, float]) -> float:
    """Matrix products only: for layers and head, the longer of the arithmetic and of reading the weights."""
    body = sum(
        m.weight.numel()
        for m in model.base_model.modules()
        if hasattr(m, "weight") and not isinstance(m, torch.nn.Embedding)
    )
    read = head.element_size() / ceilings["copy_bytes_per_second"]
    return 1e3 * sum(
        n * max(2 * r / ceilings["flops"], read) for n, r in ((body, rows), (head.numel(), head_rows))
    )


def _drafter_floor_ms(
    model: Any, draft: Any, setting: Setting, engine: Engine, ceilings: dict[str, float]
) -> float:
    head, window = (
        (model if draft.kind == "block" else draft.model).get_output_embeddings().weight,
        engine.config.max_chunk,
    )
    if draft.kind == "causal":
        passes = [(rows, rows) for rows in step_sizes(engine.config.max_rows, window - 1)]
    elif draft.kind == "block":
        passes = [(draft.model.shape.block_size, window)]
    else:
        read = setting.prefix if setting.kv_window is None else setting.kv_window + 1
        passes = [(min(read + setting.lookahead, draft.context), window)]
    return sum(
        _floor_ms(draft.model, head, setting.batch * a, setting.batch * b, ceilings) for a, b in passes
    )


def round_ms(engine: Engine, request: Request, count: int) -> float:
    """From one read to the next, in rounds that have a drafter pass. The first two rounds are left out."""
    engine.begin(request)
    times: list[float] = []
    while len(times) < count + 2 and not engine.done:
        began = time.perf_counter()
        step = engine.step(run_ahead=True)
        if step.before.needs_draft.any():
            times.append(time.perf_counter() - began)
    return 1e3 * statistics.mean(times[2:] or times)


def parts_ms(engine: Engine, timed: TimedGraphs, request: Request, count: int) -> dict[str, float]:
    """The device's time in each step of the same rounds."""
    timed.spans = []
    round_ms(engine, request, count)
    spans, timed.spans = timed.spans, None
    timing.synchronize()
    parts: dict[str, list[float]] = {}
    for key, start, end in spans:
        parts.setdefault(PARTS.get(type(key), "round_graph_ms"), []).append(start.ms_until(end))
    return {name: statistics.mean(times[2:] or times) for name, times in parts.items()}


def sampling_ms(engine: Engine, tap: SamplingTap, request: Request) -> float:
    """The sampling steps alone, on the logits of a new engine's first round."""
    engine.begin(request)
    with graphs.eager():  # a capture's tensors hold nothing yet
        engine.step()
    tap.on = False
    return 1e3 * timing.seconds_per_call([lambda: [call() for call in tap.calls.values()]] * 8, 3)


def _ms_per_token(generate: Any, ids: torch.Tensor, tokens: int) -> float:
    """The difference between a long call and a short one, which leaves prefill out."""
    short, long = (
        partial(
            generate, ids, attention_mask=torch.ones_like(ids), max_new_tokens=n, eos_token_id=None, **SAMPLED
        )
        for n in (2, 2 + tokens)
    )
    long()
    return 1e3 * (timing.median_seconds(long, 1) - timing.median_seconds(short, 3)) / tokens


@torch.no_grad()
def measure(
    model: Any, draft: Any, tokenizer: Any, setting: Setting, ceilings: dict[str, float], count: int
) -> dict[str, Any]:
    request = Request(
        prompts=torch.randint(len(tokenizer) // 2, (setting.batch, setting.prefix)).tolist(),
        max_new_tokens=setting.lookahead
        * (1 if setting.kv_window is None else 2),  # keeps a cached pass full
        options=draft.options(
            max_lookahead=setting.lookahead,
            kv_window=setting.kv_window,
            attention=setting.attention,
            tree_size=setting.tree_size,
        ),
        temperature=SAMPLED["temperature"],
        top_p=SAMPLED["top_p"],
    )
    pair = Pair(model, draft, Vocabulary.of(model, tokenizer), end_ids(model, tokenizer))
    timed = TimedGraphs()
    tap: Any = SamplingTap(backends.choose("auto", pair.device))
    engine = engine_kind(request.options)(pair, request, Runtime(tap, timed))
    row = {"sampling_ms": sampling_ms(engine, tap, request)}
    round_ms(engine, request, count)  # compiles and captures
    trials = [
        {"round_ms": round_ms(engine, request, count), **parts_ms(engine, timed, request, count)}
        for _ in range(3)
    ]
    row |= {name: statistics.median(trial[name] for trial in trials) for name in trials[0]}
    row["host_gap_ms"] = (
        row["round_ms"] - row["drafter_pass_ms"] - row["drafter_head_ms"] - row["round_graph_ms"]
    )
    row["target_pass_ms"] = row.pop("round_graph_ms") - row["sampling_ms"]

    scored = setting.batch * engine.config.max_rows
    row["floor_ms"] = _floor_ms(model, model.get_output_embeddings().weight, scored, scored, ceilings)
    row["floor_ms"] += _drafter_floor_ms(model, draft, setting, engine, ceilings)
    del engine, tap
    release()
    return row


def plain_decoding(model: Any, tokenizer: Any, batch: int, prefix: int, tokens: int) -> dict[str, float]:
    ids = torch.randint(len(tokenizer) // 2, (batch, prefix), device=timing.DEVICE)
    return {
        "generate_ms": _ms_per_token(model.generate, ids, tokens),
        "plain_ms": _ms_per_token(
            partial(autoregressive_generate, model, tokenizer=tokenizer), ids, 3 * tokens
        ),
    }


def real_text(model: Any, draft: Any, tokenizer: Any, lookahead: int, tree_size: int) -> dict[str, float]:
    stats = []
    for question in QUESTIONS:
        if tokenizer.chat_template:
            question = tokenizer.apply_chat_template(
                [{"role": "user", "content": question}],
                add_generation_prompt=True,
                tokenize=False,
                enable_thinking=draft.kind != "block",
            )
        call = partial(
            fast_generate,
            model,
            **tokenizer(question, return_tensors="pt", add_special_tokens=False),
            draft_model=draft,
            tree_size=tree_size,
            max_lookahead=lookahead,
            max_new_tokens=lookahead,
            seed=0,
            return_dict_in_generate=True,
            **SAMPLED,
        )
        call()
        stats.append(call().stats)
    tokens = sum(s.new_tokens for s in stats)
    return {
        "tokens_per_round": tokens / sum(s.rounds for s in stats),
        "tokens_per_second": tokens / sum(s.seconds for s in stats),
    }


def measure_all(model: Any, draft: Any, tokenizer: Any, records: Records, toy: bool) -> None:
    plain: dict[tuple[int, int], dict[str, float]] = {}
    for setting in SETTINGS[draft.kind][toy]:
        count = 3 if toy or setting.batch > 1 else 12 if setting.prefix > 400 else 30
        row = measure(model, draft, tokenizer, setting, records.ceilings, count)
        size = setting.batch, setting.prefix
        plain[size] = plain.get(size) or plain_decoding(model, tokenizer, *size, 4 if toy else 32)
        even = {f"break_even_{name[:-3]}": row["round_ms"] / ms for name, ms in plain[size].items()}
        records.add(drafter=draft.kind, **asdict(setting), **row, **plain[size], **even)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="tiny models and settings, as a smoke test")
    parser.add_argument("--draft", help="a real drafter, with --target")
    parser.add_argument("--target")
    args = parser.parse_args()
    if bool(args.draft) != bool(args.target):
        parser.error("--draft and --target go together")
    if not (args.toy or timing.ON_GPU):
        parser.error("the full benchmark needs a CUDA device; --toy runs anywhere")

    torch.manual_seed(0)
    if args.draft:
        records = Records("rounds-checkpoints")
        (model, tokenizer), draft = load_target(args.target), load_draft_model(args.draft)
        for tree_size in (64, 128) if draft.kind == "causal" else (0, 128):
            found = real_text(model, draft, tokenizer, 16 if args.toy else 256, tree_size)
            records.add(draft=args.draft, target=args.target, tree_size=tree_size, **found)
        measure_all(model, draft, tokenizer, records, args.toy)
        return
    for kind in ("block", "causal"):
        records = Records(f"rounds-qwen3-{kind}")
        measure_all(*random_qwen3_pair("toy" if args.toy else "8b", kind, timing.DEVICE), records, args.toy)
    measure_all(*random_pair("toy" if args.toy else "7b", timing.DEVICE), Records("rounds"), args.toy)


if __name__ == "__main__":
    main()
