"""Files from llama.cpp's own converter and quantiser, beside their originals and llama.cpp itself."""

import json
import unicodedata
import urllib.request

import pytest
import torch
import transformers

from bench.cpu.llama_cpp import FOLDER, LlamaCpp
from bench.prompts import MEASURED
from bench.servers import serving
from poebridge_fast import fast_generate, load_target, load_tokenizer
from poebridge_fast.models.checkpoints.gguf.tokenizer import tokenizer_of

from .. import hub
from . import miniatures
from .test_loading import assert_matches_dequantized, native_logits

pytestmark = pytest.mark.peer
REAL = ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]
AWKWARD = [
    "a  1 22  333\n\n  4444",
    " \t\r\n",
    "naïve 語 🦙",
    "I'LL don't",
    "x=1;<|im_end|><|end_of_text|> y",
    "e\u0301",
]


@pytest.fixture(scope="module")
def peer():
    return LlamaCpp(FOLDER, 2, only_avx2=False)


def their_tokens(peer, file, prompts, count):
    with serving(*peer.server(file, 1, 512), "-fa", "off") as server:
        for ids in prompts:
            body = {
                "prompt": ids,
                "n_predict": count,
                "temperature": 0,
                "return_tokens": True,
                "cache_prompt": False,
            }
            body |= {"logit_bias": [], "n_probs": 0}
            request = urllib.request.Request(f"{server.url}/completion", json.dumps(body).encode())
            with urllib.request.urlopen(request) as response:
                yield json.load(response)["tokens"]


def assert_same_text(model, prompt, theirs, tie):
    """Ours is llama.cpp's until two tokens are nearly tied, and each of its tokens is nearly our best."""
    rows = native_logits(model, prompt + theirs[:-1])[len(prompt) - 1 :]
    gaps = rows.max(-1).values - rows[range(len(theirs)), theirs]
    assert gaps.max() < tie
    agreed = int((gaps == 0).cumprod(0).sum())
    ours = fast_generate(model, torch.tensor([prompt]), max_new_tokens=len(theirs), do_sample=False)
    assert ours[0, len(prompt) :].tolist()[:agreed] == theirs[:agreed]
    return float((gaps == 0).float().mean())


@pytest.mark.parametrize("family", miniatures.FAMILIES)
def test_a_miniature_in_k_quants(peer, tmp_path, family):
    file = miniatures.converted(
        peer, miniatures.original(family, is_wide=True), tmp_path / "x.gguf", "Q4_K_M"
    )
    model, prompt = assert_matches_dequantized(file), miniatures.TEXT[0].tolist()
    assert {"q4_k", "q6_k"} <= {each.format.name for each in model.modules() if hasattr(each, "format")}
    (theirs,) = their_tokens(peer, file, [prompt], 12)
    assert assert_same_text(model, prompt, theirs, tie=0.25) > 0.7


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_K_M", "Q5_K_M", "IQ4_XS", "Q2_K"])
@pytest.mark.parametrize("name", REAL)
def test_real_weights(peer, tmp_path, name, kind):
    if (name, kind) == (REAL[1], "Q2_K"):
        pytest.skip("too unstable to compare: 8-bit inputs alone move its logits in transformers by a sixth")
    whole = peer.weights(hub.require(name), "BF16")
    peer.quantize(whole, file := tmp_path / "x.gguf", kind)
    model, tokenizer = (
        assert_matches_dequantized(file),
        load_tokenizer(file),
    )
    if kind == "Q4_K_M":
        assert sum(p.nbytes for p in model.parameters()) <= 1.25 * file.stat().st_size
    prompts = [tokenizer.encode(each.text(tokenizer)) for each in MEASURED[:2]]
    for prompt, theirs in zip(prompts, their_tokens(peer, file, prompts, 32), strict=True):
        assert assert_same_text(model, prompt, theirs, tie=1.0) > 0.8
    file.unlink()


def test_added_tokens_and_bos_are_the_originals(peer):
    phi, llama = (
        tokenizer_of(peer.source / f"models/ggml-vocab-{x}.gguf", {}) for x in ("phi-3", "llama-bpe")
    )
    ids = phi.encode("<|user|>\nHi<|end|>\n<|assistant|>\n", add_special_tokens=False)
    assert phi.convert_ids_to_tokens(ids) == [
        "<|user|>",
        "▁Hi",
        "<|end|>",
        "<|assistant|>",
    ]
    assert llama.encode("Hello") == [128000, 9906] and len(llama) == 128256


@pytest.mark.parametrize("name", REAL)
def test_real_tokenizers_and_unquantised_logits(peer, name):
    file = peer.weights(hub.require(name), "BF16")
    # AutoTokenizer would leave out a step of their tokenizer.json, which splits off the digits.
    ours, original = load_tokenizer(file), transformers.TokenizersBackend.from_pretrained(name)
    assert ours.get_vocab() == original.get_vocab()
    for text in [*AWKWARD, *(each.text(original) for each in MEASURED)]:
        assert (ids := ours.encode(text)) == original.encode(text)
        assert ours.decode(ids, skip_special_tokens=True) == original.decode(ids, skip_special_tokens=True)
    assert [each.text(ours) for each in MEASURED] == [each.text(original) for each in MEASURED]
    assert torch.equal(*(native_logits(load_target(each, "cpu"), ids[:64]) for each in (file, name)))


@pytest.mark.parametrize(
    "vocabulary", ["gemma-4", "llama-bpe", "llama-spm", "phi-3", "qwen2", "qwen35", "starcoder"]
)
def test_other_tokenizers_give_their_originals_tokens(peer, vocabulary):
    """llama.cpp keeps each vocabulary with some texts, and their tokens.

    transformers' own tokenizers differ from those in two ways, and we follow them: Qwen3.5's normalises, and
    Llama 2's adds no space before one.
    """
    file = peer.source / "models" / f"ggml-vocab-{vocabulary}.gguf"
    texts = file.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    wanted = [list(map(int, line.split())) for line in file.with_suffix(".gguf.out").read_text().splitlines()]
    differs = {
        "qwen35": lambda x: not unicodedata.is_normalized("NFC", x),
        "llama-spm": lambda x: x[:1] == " ",
    }
    pairs = [
        x for x in zip(texts, wanted, strict=False) if not differs.get(vocabulary, lambda _: False)(x[0])
    ]
    tokenizer = tokenizer_of(file, {})
    assert len(pairs) > 25 and all(tokenizer.encode(x, add_special_tokens=False) == ids for x, ids in pairs)
