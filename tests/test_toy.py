"""The bundled pair: its problems, its files, its training script and what it can do."""

import random
import re
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from bench.toy import checkpoints, train
from bench.toy.muon import orthogonalise
from poebridge_fast import fast_generate, load_draft_model, toy
from poebridge_fast.baselines import autoregressive_generate, diffusion_generate
from poebridge_fast.evaluation.decoding import dflash_assistant
from poebridge_fast.models.checkpoints.loading import load_with_tokenizer
from poebridge_fast.toy.problems import chat_prompt, held_out_problems, training_problem

from .factory import Recorder

PROBLEMS = held_out_problems()


@pytest.fixture(scope="module")
def pair():
    model, tokenizer = load_with_tokenizer(toy.TARGET, "cpu", "float32")
    return model, tokenizer, load_draft_model(toy.DRAFT, "cpu", "float32")


@pytest.fixture(scope="module")
def training_tokenizer():
    rng = random.Random(1)
    return checkpoints.train_tokenizer(text for p in PROBLEMS for text in (p.question, p.solution(rng)))


def chat(question):
    return [{"role": "user", "content": question}]


def solve(pair, generate, count, **arguments):
    """The share of the first `count` held-out problems that come out right, and the tokens per round."""
    model, tokenizer, _ = pair
    problems = PROBLEMS[:count]
    prompts = [chat_prompt(p.question) for p in problems]
    inputs = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    out = generate(model, **inputs, seed=0, return_dict_in_generate=True, **arguments)
    texts = tokenizer.batch_decode(out.sequences)
    right = sum(f"\\boxed{{{p.answer}}}" in text for p, text in zip(problems, texts, strict=True))
    return right / count, out.stats.tokens_per_round


def test_answers_follow_from_the_words_of_the_question():
    signs = {"has": 1, "finds": 1, "buys": 1, "wins": 1, "loses": -1, "sells": -1, "drops": -1}
    rng = random.Random(0)
    for problem in PROBLEMS:
        total = sum(signs[verb] * int(n) for verb, n in re.findall(r"(\w+) (\d+)", problem.question))
        assert problem.answer == total
        assert f"\\boxed{{{total}}}" in problem.solution(rng)


def test_training_never_sees_the_numbers_of_a_held_out_problem():
    rng = random.Random(0)
    held_out = {(p.start, p.changes) for p in PROBLEMS}
    seen = {(p.start, p.changes) for p in (training_problem(rng) for _ in range(20_000))}
    assert len(held_out) == 1000
    assert not held_out & seen  # an unfiltered sample of this size would share hundreds


def test_the_example_is_held_out():
    assert toy.EXAMPLE in [p.question for p in PROBLEMS]


def test_the_checkpoints_are_under_6_mb():
    assert sum(f.stat().st_size for folder in (toy.DRAFT, toy.TARGET) for f in Path(folder).iterdir()) < 6e6


def test_training_prompts_are_those_of_the_chat_template(pair):
    _, tokenizer, draft = pair
    for loaded in (tokenizer, draft.tokenizer):
        prompt = loaded.apply_chat_template(chat(toy.EXAMPLE), add_generation_prompt=True, tokenize=False)
        assert prompt == chat_prompt(toy.EXAMPLE)


def test_only_the_drafter_has_the_mask(pair):
    _, tokenizer, draft = pair
    assert draft.tokenizer.get_vocab() == {**tokenizer.get_vocab(), "<|mask|>": len(tokenizer)}


def test_any_text_survives_the_tokenizer(pair):
    _, tokenizer, _ = pair
    text = "Zwölf 🍎\tand 12 more\n"
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_the_drafter_is_scored_on_its_masks_alone(training_tokenizer):
    inputs, labels = train.drafter_batch(training_tokenizer, random.Random(0))
    masked = inputs == training_tokenizer.token_to_id(checkpoints.MASK)
    assert torch.equal(masked, labels != train.IGNORED)
    assert torch.equal(masked[1::2], masked[1::2].cummax(1).values)  # a prefix, then nothing but masks
    for row in torch.where(masked, labels, inputs).tolist():
        text = "".join(map(training_tokenizer.id_to_token, row))
        assert re.search(r"\.(<\|endoftext\|>)+$", text) and text.count("boxed") == 1


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_orthogonalise_evens_out_singular_values(shape):
    values = torch.linalg.svdvals(orthogonalise(100 * torch.randn(shape)))
    assert values.min() > 0.6 and values.max() < 1.25


def test_a_seed_fixes_what_training_writes_and_it_loads(tmp_path):
    def files(folder):
        return {str(f.relative_to(folder)): f.read_bytes() for f in folder.glob("*/*")}

    for name in ("first", "second"):
        train.train(tmp_path / name, seed=0, target_steps=2, drafter_steps=2)
        train.train_block(tmp_path / name, Path(toy.TARGET), seed=0, steps=2)
    written = files(tmp_path / "first")
    assert written == files(tmp_path / "second")
    for name, content in written.items():
        if not name.endswith(".safetensors"):
            assert content == (Path(toy.DRAFT).parent / name).read_bytes(), name

    model, _ = load_with_tokenizer(tmp_path / "first/target", "cpu")
    for draft in (load_draft_model(tmp_path / "first" / name, "cpu") for name in ("draft", "block")):
        out = fast_generate(
            model, torch.tensor([[1, 2]]), draft_model=draft, min_new_tokens=3, max_new_tokens=3
        )
        assert out.shape == (1, 5)


@pytest.mark.slow
def test_the_dspark_drafter_is_the_block_drafter_with_a_trained_head(tmp_path):
    train.train_block(tmp_path, Path(toy.TARGET), 0, 2, Path(toy.BLOCK_DRAFT))
    block = load_file(Path(toy.BLOCK_DRAFT, "model.safetensors"))
    for folder in (tmp_path / "dspark", Path(toy.DSPARK_DRAFT)):
        weights = load_file(folder / "model.safetensors")
        assert all(torch.equal(weights[name], x) for name, x in block.items())
        assert (
            weights["markov_head.markov_w2.weight"].any() and load_draft_model(folder, "cpu").kind == "dspark"
        )


def test_training_does_not_overwrite_a_pair(tmp_path, capsys):
    (tmp_path / "target").mkdir()
    with pytest.raises(SystemExit):
        train.main([str(tmp_path)])
    assert "exists already" in capsys.readouterr().err


def test_the_bridge_keeps_the_accuracy_that_the_drafter_alone_loses(pair):
    target, _ = solve(pair, autoregressive_generate, 40)
    bridge, tokens_per_round = solve(pair, fast_generate, 40, draft_model=pair[2])
    drafter, _ = solve(pair, diffusion_generate, 20, draft_model=pair[2], tokens_per_step=8)
    assert target == 1
    assert bridge >= 0.97 * target
    assert tokens_per_round >= 3
    assert drafter < 0.6


def test_at_a_high_weight_accuracy_rises_with_candidates(pair):
    one, eight = (
        solve(pair, fast_generate, 40, draft_model=pair[2], mixture_weight=0.95, n_parallel_samples=k)[0]
        for k in (1, 8)
    )
    assert eight >= one + 0.1


def test_a_tree_gets_more_tokens_from_the_papers_rows_at_the_same_accuracy(pair):
    generate = partial(
        fast_generate, draft_model=pair[2], do_sample=True, temperature=0.2, top_p=0.95, top_k=0
    )
    windows, tree = (solve(pair, generate, 60, tree_size=rows) for rows in (0, 128))
    assert tree[0] == windows[0] == 1 and tree[1] >= 1.17 * windows[1]


def test_the_block_drafter_is_small_and_drafts_well(pair):
    assert sum(file.stat().st_size for file in Path(toy.BLOCK_DRAFT).iterdir()) < 1e6
    accuracy, tokens_per_round = solve(
        pair, fast_generate, 40, draft_model=load_draft_model(toy.BLOCK_DRAFT, "cpu"), tree_size=16
    )
    assert accuracy == 1 and tokens_per_round > 8


def test_a_tree_that_follows_the_parent_gets_more_tokens_than_one_of_marginals(pair):
    marginal, conditioned = (
        solve(
            pair, fast_generate, 6, draft_model=load_draft_model(name, "cpu"), tree_size=64, do_sample=False
        )
        for name in (toy.BLOCK_DRAFT, toy.DSPARK_DRAFT)
    )
    assert marginal[0] == conditioned[0] == 1 and conditioned[1] > 1.1 * marginal[1]


@pytest.mark.skipif(
    not hasattr(transformers, "MuseGlimmerAssistantModel"), reason="needs transformers' DFlash"
)
def test_a_window_gives_the_chunks_of_transformers_own_dflash_decoding(pair):
    model, tokenizer, _ = pair
    draft = load_draft_model(toy.BLOCK_DRAFT, "cpu", "float32", quantize="none")
    assisted = {"assistant_model": dflash_assistant(draft), "speculation_type": "dflash"}
    for problem in PROBLEMS[:8]:
        ids = tokenizer(chat_prompt(problem.question), return_tensors="pt").input_ids
        text = model.generate(ids, do_sample=False, streamer=(theirs := Recorder()), **assisted)
        rounds, begun = [], text[:, : ids.shape[1] + 1]  # its prefill makes the first token
        fast_generate(model, begun, draft_model=draft, do_sample=False, tree_size=0, trace=rounds.append)
        assert [r.delivered for r in rounds] == [len(chunk[0]) for chunk in theirs.calls[2:-1]]
