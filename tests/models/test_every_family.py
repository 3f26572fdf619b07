"""Every causal family in transformers gives generate()'s logits."""

import re

import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as FAMILIES

from poebridge_fast import fast_generate
from poebridge_fast.models.fallback.abilities import cache_argument
from poebridge_fast.models.families import BY_MODEL_TYPE

from ..factory import ROOT, padded, scripted_drafter
from .tiny_families import VOCAB, tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
SETTINGS = {"max_new_tokens": 16, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
SETTINGS |= {"eos_token_id": None, "forced_eos_token_id": None, "pad_token_id": VOCAB - 1}
# These make one token a round, like the families whose cache cannot be rolled back.
STEPPED = {"blt", "camembert", "cpmant", "data2vec-text", "moshi", "roberta", "roberta-prelayernorm"}
STEPPED |= {"xlm", "xlm-roberta", "xlm-roberta-xl", "xlstm", "xmod"}
# No tiny model of theirs generates text.
UNTESTED = {
    "gemma3n",
    "gemma4_assistant",
    "gemma4_unified_assistant",
    "musicgen",
    "musicgen_melody",
    "prophetnet",
}


def test_the_manual_lists_the_same_exceptions():
    page = (ROOT / "docs" / "models.md").read_text(encoding="utf-8")
    for label, families in (("one token a round", STEPPED), ("untested", UNTESTED)):
        (row,) = re.findall(rf"^\| {label}[^|]*\|(.*)\|$", page, re.MULTILINE)
        assert set(re.findall(r"`([\w-]+)`", row)) == families


def logits_of(output):
    return torch.stack(output.logits, 1)


@pytest.mark.parametrize("family", sorted(set(FAMILIES) - UNTESTED))
def test_family(family):
    model, prompts = tiny_model(family), [torch.randint(5, 90, (n,)).tolist() for n in (9, 6)]
    alone = [model.generate(**padded([prompt]), **SETTINGS) for prompt in prompts]
    text = alone[0].sequences[0].tolist()
    text[13] = (text[13] + 1) % VOCAB  # so that a draft is rolled back
    draft = scripted_drafter(text, model.config.get_text_config().vocab_size)
    inputs = padded(prompts, VOCAB - 1) | SETTINGS
    stepped = family in STEPPED or (cache_argument(model) is None and family not in BY_MODEL_TYPE)
    expected = logits_of(model.generate(**inputs)) if stepped else torch.cat(list(map(logits_of, alone)))
    spread = float(expected[expected.isfinite()].std())
    assert spread > 0
    for tree_size in (0, 8):
        found = fast_generate(model, draft_model=draft, mixture_weight=0, tree_size=tree_size, **inputs)
        torch.testing.assert_close(logits_of(found), expected, atol=1e-3 * spread, rtol=0)
        assert (found.stats.tokens_per_round == 1) == stepped
