"""generate()'s `assistant_model`, as a drafter."""

import weakref
from typing import Any

from .. import compat
from ..models.checkpoints.checkpoint import find_tokenizer
from ..models.checkpoints.folder import ASSISTANT_TYPES
from ..models.drafters.assistant import AssistantDraftModel
from ..models.drafters.base import DraftModel
from ..models.drafters.causal import CausalDraftModel
from ..models.drafters.lookup import LOOKUP
from ..models.fallback.abilities import is_causal_lm

drafters: weakref.WeakKeyDictionary[Any, DraftModel] = weakref.WeakKeyDictionary()  # by their assistant


def drafter_of(draft_model: Any, assistant: Any = None, tokenizer: Any = None) -> DraftModel:
    """The one that a call names by either argument, or else `LOOKUP`. `tokenizer` is the assistant's."""
    if assistant is not None and draft_model is not None:
        raise ValueError("draft_model and assistant_model both name the drafter: pass one")
    if assistant is None or isinstance(assistant, DraftModel):
        if not isinstance(found := draft_model if assistant is None else assistant, DraftModel | None):
            raise TypeError(
                f"draft_model must come from load_draft_model(), but is {type(found).__name__}; "
                "pass a loaded causal LM as assistant_model, unless the two models are swapped"
            )
        return LOOKUP if found is None else found
    if not is_causal_lm(assistant := compat.uncompiled(assistant)):
        raise TypeError(
            f"assistant_model must be a transformers causal LM, not {type(assistant).__name__}; "
            "load any other drafter with load_draft_model()"
        )
    if assistant not in drafters:
        # A second object over the same attributes sees every change to the first, but does not keep it alive.
        alias = object.__new__(type(assistant))
        object.__setattr__(alias, "__dict__", vars(assistant))
        drafters[assistant] = (
            AssistantDraftModel.around(alias)
            if assistant.config.model_type in ASSISTANT_TYPES
            else CausalDraftModel(alias, tokenizer or find_tokenizer(assistant))
        )
    elif drafters[assistant].kind == "causal" and not (
        tokenizer is None or tokenizer is drafters[assistant].tokenizer
    ):
        drafters[assistant] = CausalDraftModel(drafters[assistant].model, tokenizer)
    return drafters[assistant]
