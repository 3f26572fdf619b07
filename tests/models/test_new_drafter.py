"""A new kind of drafter is one class and one entry: here, a weightless one that follows the parent."""

import json

import pytest
import torch

from poebridge_fast import fast_generate, load_draft_model
from poebridge_fast.engine.interfaces import Drafter
from poebridge_fast.models.drafters import loading
from poebridge_fast.models.drafters.base import DrafterSpec, DraftModel, Shape

from .. import factory


class Successor(Drafter):
    """After token i it guesses i + 1."""

    is_conditional, dtype = True, torch.float32

    def __init__(self, setup):
        self.device, self.capturable = setup.target.device, setup.backend.capturable
        self._logits = torch.eye(setup.target.config.vocab_size, device=self.device).roll(1, 1) * 9

    def propose(self, state, wanted, positions, max_kv_len):
        return self._logits[state.last_tokens()]

    def expand(self, state, layout):
        return self._logits[torch.where(layout.tree.tokens < 0, state.last_tokens(), layout.tree.tokens)]


class SuccessorModel(DraftModel):
    spec = DrafterSpec(
        "successor",
        lambda checkpoint: checkpoint.settings["model_type"] == "successor",
        lambda checkpoint, device, dtype, form: SuccessorModel(None, None).to(device),
        trees=(Shape(4, 3), Shape(4, 3)),
    )

    def drafter(self, setup):
        return Successor(setup)


@pytest.mark.parametrize("options", [{}, {"tree_size": 4}, {"mixture_weight": 0.5}], ids=str)
def test_it_drafts_on_every_kind_of_tree(monkeypatch, tmp_path, backend, device, options):
    monkeypatch.setattr(loading, "SPECS", [SuccessorModel.spec, *loading.SPECS])
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "successor"}))
    target, draft = factory.counting_pair()[0].to(device), load_draft_model(tmp_path, device)
    arguments = factory.padded([[3], [1, 7]], device=device) | {"max_new_tokens": 6}
    out = fast_generate(
        target, draft_model=draft, backend=backend, return_dict_in_generate=True, **arguments, **options
    )
    assert torch.equal(out.sequences, target.generate(**arguments)) and out.stats.rounds <= 3
