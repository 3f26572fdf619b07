"""Train the toy models on one core: `python -m bench.toy.train OUTPUT`.

The target learns next-token prediction. The drafter starts from the target's weights, as Dream starts from
Qwen2.5's, and learns to fill in masks with bidirectional attention. The block drafter learns the frozen
target's own answers from its hidden states. The DSpark drafter is that one, frozen, with a Markov head.

Training is seeded. On an AMD EPYC the pair takes 16.5 minutes, the block drafter 7.5 and the DSpark head 2.3.
"""

import argparse
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from tokenizers import Tokenizer
from transformers import AutoTokenizer, Qwen2ForCausalLM, get_wsd_schedule

from poebridge_fast.toy import BLOCK_DRAFT, MAX_NEW_TOKENS, TARGET
from poebridge_fast.toy.problems import chat_prompt, training_problem

from . import checkpoints
from .block_network import BlockNetwork
from .muon import Muon

BATCH_SIZE = 16
TARGET_STEPS = 3000
DRAFTER_STEPS = 3600
BLOCK_STEPS = 3000
MARKOV_STEPS = 1500
EPOCHS = 6  # of the block drafter, over the target's answers
LEARNING_RATE = 3e-3
IGNORED = -100

# Input ids and labels, both [B, T]. A label is the token that belongs at its own position.
Batch = tuple[torch.Tensor, torch.Tensor]


def examples(tokenizer: Tokenizer, rng: random.Random) -> list[tuple[list[int], list[int]]]:
    """The prompt ids and answer ids of a batch of fresh training problems."""
    problems = [training_problem(rng) for _ in range(BATCH_SIZE)]
    return [
        (tokenizer.encode(chat_prompt(p.question)).ids, tokenizer.encode(p.solution(rng)).ids)
        for p in problems
    ]


def target_batch(tokenizer: Tokenizer, rng: random.Random) -> Batch:
    """Whole conversations, with the loss on the answer and the end of its turn."""
    end = checkpoints.special_id(tokenizer, checkpoints.TURN_END)
    rows = examples(tokenizer, rng)
    inputs = torch.full((len(rows), max(len(prompt) + len(answer) for prompt, answer in rows) + 1), end)
    labels = torch.full_like(inputs, IGNORED)
    for row, (prompt, answer) in enumerate(rows):
        text = torch.tensor([*prompt, *answer, end])
        inputs[row, : len(text)] = text
        labels[row, len(prompt) : len(text)] = text[len(prompt) :]
    return inputs, labels


def drafter_batch(tokenizer: Tokenizer, rng: random.Random) -> Batch:
    """Answers padded with end-of-text up to the token budget, and partly masked.

    Half of the rows hide everything after a prefix, which is what the bridge shows the drafter. The others
    hide a random share of positions, which is what it sees when it decodes alone.
    """
    rows = examples(tokenizer, rng)
    length = max(len(prompt) for prompt, _ in rows) + MAX_NEW_TOKENS
    text = torch.full((len(rows), length), checkpoints.special_id(tokenizer, checkpoints.END_OF_TEXT))
    hidden = torch.zeros_like(text, dtype=torch.bool)
    for row, (prompt, answer) in enumerate(rows):
        text[row, : len(prompt) + len(answer)] = torch.tensor(prompt + answer)
        if row % 2:
            hidden[row, len(prompt) + rng.randint(0, len(answer)) :] = True
        else:
            hidden[row, len(prompt) :] = torch.rand(length - len(prompt)) < rng.random()
    mask = checkpoints.special_id(tokenizer, checkpoints.MASK)
    return text.masked_fill(hidden, mask), text.masked_fill(~hidden, IGNORED)


def loss_on(model: Qwen2ForCausalLM, batch: Batch, *, causal: bool) -> torch.Tensor:
    inputs, labels = batch
    length = inputs.shape[1]
    attention_mask = None if causal else torch.zeros(1, 1, length, length)
    states = model.model(inputs, attention_mask=attention_mask).last_hidden_state
    # In both models, output i-1 predicts position i.
    scored = labels[:, 1:] != IGNORED
    return F.cross_entropy(model.lm_head(states[:, :-1][scored]), labels[:, 1:][scored])


def answers_of(target: Any, tokenizer: Any, rng: random.Random, count: int) -> list[tuple[list[int], int]]:
    """Fresh problems as the target answers them: each whole text, and the length of its prompt."""
    found = []
    for _ in range(0, count, 256):
        prompts = [chat_prompt(training_problem(rng).question) for _ in range(256)]
        inputs = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
        for text, real in zip(target.generate(**inputs), inputs.attention_mask, strict=True):
            found.append((text[text != tokenizer.pad_token_id].tolist(), int(real.sum())))
    return found


def fit(model: torch.nn.Module, next_loss: Callable[[], torch.Tensor], steps: int) -> None:
    """Muon for the layers' matrices and AdamW for the rest."""
    matrices = [p for name, p in model.named_parameters() if "layers." in name and p.ndim == 2]
    others = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    optimizers: list[torch.optim.Optimizer] = (
        [Muon(matrices, lr=LEARNING_RATE, weight_decay=0.1)] if matrices else []
    )
    optimizers.append(torch.optim.AdamW(others, lr=LEARNING_RATE, betas=(0.9, 0.98), weight_decay=0.0))
    schedules = [
        get_wsd_schedule(optimizer, steps // 50, steps // 2, num_training_steps=steps, decay_type="linear")
        for optimizer in optimizers
    ]
    started = time.perf_counter()
    for step in range(1, steps + 1):
        loss = next_loss()
        model.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        if step % 100 == 0 or step == steps:
            seconds = time.perf_counter() - started
            print(f"  step {step}/{steps}  loss {loss.item():.3f}  {seconds:.0f} s", flush=True)


def train(output: Path, seed: int, target_steps: int, drafter_steps: int) -> None:
    """Write `output/target` and `output/draft`."""
    torch.manual_seed(seed)
    rng = random.Random(seed)
    sample = [training_problem(rng) for _ in range(2000)]
    tokenizer = checkpoints.train_tokenizer(text for p in sample for text in (p.question, p.solution(rng)))
    model = checkpoints.new_model(tokenizer)

    print("target", flush=True)
    fit(model, lambda: loss_on(model, target_batch(tokenizer, rng), causal=True), target_steps)
    checkpoints.save_target(output / "target", model, tokenizer)

    print("drafter", flush=True)
    fit(model, lambda: loss_on(model, drafter_batch(tokenizer, rng), causal=False), drafter_steps)
    checkpoints.save_drafter(output / "draft", model, tokenizer)


def train_block(
    output: Path, target_folder: Path, seed: int, steps: int, block_folder: Path | None = None
) -> None:
    """Write `output/block` for the saved target; or, given such a drafter, `output/dspark`."""
    torch.manual_seed(seed)
    rng = random.Random(seed)
    print("block drafter" if block_folder is None else "DSpark head", flush=True)
    tokenizer = AutoTokenizer.from_pretrained(target_folder)
    target = Qwen2ForCausalLM.from_pretrained(target_folder, dtype=torch.float32).requires_grad_(False)
    answers = answers_of(target, tokenizer, rng, steps * BATCH_SIZE // EPOCHS)
    network = BlockNetwork(mask_id=len(tokenizer))  # the first padding row of the target's embedding
    trained: torch.nn.Module = network
    if block_folder is not None:
        network.load_state_dict(load_file(block_folder / "model.safetensors"))
        trained = network.add_markov_head(target.config.vocab_size)
    fit(trained, lambda: network.loss(target, rng.sample(answers, BATCH_SIZE)), steps)
    network.save(output / ("block" if block_folder is None else "dspark"), target)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.toy.train", description=__doc__)
    parser.add_argument(
        "output",
        type=Path,
        nargs="?",
        default=Path("toy-pair"),
        help="folder for draft/, block/, dspark/ and target/ (default: %(default)s)",
    )
    parser.add_argument("--seed", type=int, default=0)
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--block-only", action="store_true", help="train only block/, for the bundled target")
    only.add_argument("--dspark-only", action="store_true", help="train only dspark/, on the bundled block/")
    args = parser.parse_args(argv)
    names = (
        ["block"]
        if args.block_only
        else ["dspark"]
        if args.dspark_only
        else ["draft", "block", "dspark", "target"]
    )
    for name in names:
        if (args.output / name).exists():
            parser.error(f"{args.output / name} exists already; remove it or name another folder")
    args.output.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)  # sums then have one order, so a seed fixes the weights on a given machine
    target, block = Path(TARGET), Path(BLOCK_DRAFT)
    if "target" in names:
        train(args.output, args.seed, TARGET_STEPS, DRAFTER_STEPS)
        target, block = args.output / "target", args.output / "block"
    if "block" in names:
        train_block(args.output, target, args.seed, BLOCK_STEPS)
    if "dspark" in names:
        train_block(args.output, target, args.seed, MARKOV_STEPS, block)


if __name__ == "__main__":
    main()
