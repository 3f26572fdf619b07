"""The whole round, beside its floor, plain decoding and transformers: `python -m bench.rounds`.

By default the models have the true shapes and random weights, which say nothing about acceptance. With
--draft and --target it runs real checkpoints, and also measures tokens a round and a second on a few prompts.

A round is timed over `Engine.step()`, with top_p 0.95, after 400 tokens, and includes a drafter pass. In a
second run the device never waits for the host, and CUDA events give its busy time; the difference is the
host gap. The drafter and the sampling are timed alone, and the target's share is the rest.

Beside the aims in docs/performance.md, these hold on an H100: 8.2 ms for DFlash on a tree of 128, a host
gap under 1%, a third of the time of transformers' DFlash decoding, and 14.5 ms (floor 10.7) for the paper's
pair with an FP8 drafter.
"""

import argparse
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from poebridge_fast import backends, fast_generate, load_draft_model, presets, release
from poebridge_fast.engine import graphs
from poebridge_fast.engine.engine import Engine
from poebridge_fast.engine.method import Runtime
from poebridge_fast.engine.sequence import Sequence as Text
from poebridge_fast.evaluation.decoding import Decoding
from poebridge_fast.models.checkpoints.loading import load_with_tokenizer

from . import timing
from .probes import SamplingTap, TimedGraphs
from .records import Records
from .workloads import (
    PAIRS,
    SAMPLED,
    Models,
    Setting,
    begin,
    engine_for,
    floor_ms,
    quantized_models,
    random_models,
)

# By their names in `PAIRS`. These come first, and the others follow with --more.
FIRST = {
    "block": (
        Setting(plain=True),
        Setting(tree_size=64),
        Setting(tree_size=128),
        Setting(tree_size=32, lookup=True),
    ),
    "masked": (Setting(), Setting(fp8=True), Setting(plain=True)),
    "hybrid": (Setting(plain=True), Setting(tree_size=16), Setting(tree_size=64)),
    "experts": (Setting(plain=True), Setting(tree_size=16), Setting(tree_size=64)),
}
# Qwen3-8B and its DFlash drafter, by the target's format. They follow the first.
QUANTIZED = {
    "fp8": (Setting(tree_size=64), Setting(tree_size=64, fp8=True), Setting(plain=True)),
    "int4": (Setting(tree_size=32), Setting(tree_size=16), Setting(plain=True)),
    "int8": (Setting(tree_size=64), Setting(plain=True)),
}
MORE = {
    "causal": (Setting(tree_size=64), Setting(tree_size=16)),
    "block": (
        Setting(),
        Setting(2000, tree_size=64),
        Setting(batch=8, tree_size=64),
        Setting(tree_size=64, fp8=True),
    ),
    "masked": (
        Setting(tree_size=128),
        Setting(lookahead=128, kv_window=16),
        Setting(2000),
        Setting(2000, lookahead=128, kv_window=16),
        Setting(batch=8),
    ),
}


def at_toy_size(setting: Setting) -> Setting:
    return replace(
        setting, prefix=20, batch=min(setting.batch, 2), lookahead=40, tree_size=setting.tree_size // 8
    )


def round_ms(engine: Engine, texts: list[Text], count: int) -> float:
    """From one read to the next, in rounds that have a drafter pass. The first two rounds are left out."""
    begin(engine, texts)
    times: list[float] = []
    while len(times) < count + 2 and engine.busy:
        began = time.perf_counter()
        step = engine.step(run_ahead=True)
        if step.before.needs_draft.any():
            times.append(time.perf_counter() - began)
    return 1e3 * statistics.mean(times[2:] or times)


def device_ms(engine: Engine, timed: TimedGraphs, texts: list[Text], count: int) -> float:
    """The device's own time in the same rounds' graphs."""
    timed.spans = []
    round_ms(engine, texts, count)
    spans, timed.spans = timed.spans, None
    timing.synchronize()
    parts: dict[type, list[float]] = {}
    for key, start, end in spans:
        parts.setdefault(type(key), []).append(start.ms_until(end))
    return sum(statistics.mean(times[2:] or times) for times in parts.values())


def drafter_ms(engine: Any, texts: list[Text]) -> float:
    """The drafter's second pass and its head, alone."""
    begin(engine, texts)
    host, proposer = engine.step().after, engine.method.proposer
    length, state = int(host.length.max()), engine.method.state
    key = proposer.key(engine.method.buckets[-1], proposer.max_positions, length, True)
    passes = proposer.lookahead

    def run() -> None:
        if passes is not None:
            passes.run(passes.plan(host, host.active), state, state.active, None)
        proposer.builder.draft(state, state.active, key.positions, key.max_kv_len, key.bucket.rows)

    return 1e3 * timing.seconds_per_call([run] * 2, 3)


def sampling_ms(engine: Engine, tap: SamplingTap, texts: list[Text]) -> float:
    """The sampling steps alone, on the logits of a new engine's first round."""
    begin(engine, texts)
    with graphs.eager():  # a capture's tensors hold nothing yet
        engine.step()
    tap.on = False
    return 1e3 * timing.seconds_per_call([lambda: [call() for call in tap.calls.values()]] * 8, 3)


@torch.no_grad()
def measure(models: Models, setting: Setting, ceilings: dict[str, float], count: int) -> dict[str, float]:
    timed = TimedGraphs()
    tap: Any = SamplingTap(backends.choose("auto", timing.DEVICE))
    engine, texts = engine_for(models, setting, Runtime(tap, timed))
    sampling = sampling_ms(engine, tap, texts)
    round_ms(engine, texts, count)  # compiles and captures
    trials = [(round_ms(engine, texts, count), device_ms(engine, timed, texts, count)) for _ in range(3)]
    whole, busy = map(statistics.median, zip(*trials, strict=True))
    drafter = 0.0 if setting.plain or setting.lookup else drafter_ms(engine, texts)
    engine.reset(engine.method.workload)
    return {
        "round_ms": whole,
        "floor_ms": floor_ms(models, setting, engine, ceilings),
        "drafter_ms": drafter,
        "target_ms": busy - drafter - sampling,
        "sampling_ms": sampling,
        "host_gap_ms": whole - busy,
    }


def transformers_rows(models: Models, setting: Setting, tokens: int) -> Iterator[dict[str, Any]]:
    """A step of generate(), and of its own decoding with the drafter, if it has one."""
    model, draft, tokenizer = models
    prompt = torch.randint(len(tokenizer) // 2, (1, setting.prefix), device=timing.DEVICE)
    sampling = SAMPLED | {"max_new_tokens": tokens, "eos_token_id": None}
    decoding = Decoding(model, tokenizer, draft)
    for method in decoding.methods([{"mixture_weight": 0, "tree_size": 1}]):
        if not method.is_ours:
            answers = [decoding.answer(method, prompt, sampling, seed) for seed in range(3)]
            step = min(1e3 * answer.decode_seconds / max(1, answer.rounds) for answer in answers)
            yield {"peer": method.label, "prefix": setting.prefix, "round_ms": step}


def measure_all(models: Models, pair: str, settings: Sequence[Setting], records: Records, toy: bool) -> None:
    for setting in map(at_toy_size, settings) if toy else settings:
        count = 3 if toy or setting.batch > 1 else 12 if setting.prefix > 400 else 30
        with records.unless_refused(pair=pair, **asdict(setting)):
            records.add(pair=pair, **asdict(setting), **measure(models, setting, records.ceilings, count))
        release()
    if settings[0].plain:
        with records.unless_refused(pair=pair, peer="transformers"):
            for row in transformers_rows(
                models, at_toy_size(settings[0]) if toy else settings[0], 6 if toy else 24
            ):
                records.add(pair=pair, **row)


def real_text(models: Models, lookahead: int, tree_size: int) -> dict[str, float]:
    (model, draft, tokenizer), stats = models, []
    for question in presets.PROMPTS[:3]:
        if tokenizer.chat_template:
            question = tokenizer.apply_chat_template(
                [{"role": "user", "content": question}],
                add_generation_prompt=True,
                tokenize=False,
                enable_thinking=draft.spec.drafts_thoughts,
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


def measure_checkpoints(draft_name: str, target_name: str, toy: bool) -> Records:
    records, pair = Records("rounds-checkpoints", toy), f"{target_name}, {draft_name}"
    (model, tokenizer), draft = load_with_tokenizer(target_name), load_draft_model(draft_name)
    models, sizes = Models(model, draft, tokenizer), (0, 128) if draft.spec.drafts_windows else (64, 128)
    for size in sizes:
        records.add(pair=pair, tree_size=size, **real_text(models, 16 if toy else 256, size))
    measure_all(
        models, pair, [Setting(plain=True), *(Setting(tree_size=size) for size in sizes)], records, toy
    )
    return records


def measure_shapes(more: bool, toy: bool) -> Records:
    records = Records("rounds-more" if more else "rounds", toy)
    for kind, settings in (MORE if more else FIRST).items():
        with records.unless_refused(pair=PAIRS[kind]):
            measure_all(random_models(kind, toy, timing.DEVICE), PAIRS[kind], settings, records, toy)
    for how, given in () if more else QUANTIZED.items():
        settings = tuple(replace(setting, quantize=how) for setting in given)
        with records.unless_refused(pair=PAIRS["block"], quantize=how):
            measure_all(quantized_models(how, toy, timing.DEVICE), PAIRS["block"], settings, records, toy)
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="tiny models and settings, as a smoke test")
    parser.add_argument("--more", action="store_true", help="the settings that have no target")
    parser.add_argument("--draft", help="a real drafter, with --target")
    parser.add_argument("--target")
    args = parser.parse_args()
    if bool(args.draft) != bool(args.target):
        parser.error("--draft and --target go together")
    if not (args.toy or timing.ON_GPU):
        parser.error("the full benchmark needs a CUDA device; --toy, or TOY=1 for make, runs anywhere")

    torch.manual_seed(0)
    records = (
        measure_checkpoints(args.draft, args.target, args.toy)
        if args.draft
        else measure_shapes(args.more, args.toy)
    )
    raise SystemExit(records.failed)


if __name__ == "__main__":
    main()
