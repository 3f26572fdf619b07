"""The lm-eval model "poebridge": lm-eval's Hugging Face model, with its decoding replaced."""

import logging
import random
from dataclasses import asdict
from datetime import timedelta
from typing import Any

import lm_eval.models  # noqa: F401  (the stock models must be registered before ours)
import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils_hf import MultiTokenEOSCriteria
from transformers import StoppingCriteriaList

from .. import presets
from ..config import Options
from ..hf.delivery import HostCriterion
from ..models.checkpoints.loading import load_with_tokenizer
from ..models.drafters.loading import load_draft_model
from ..models.drafters.lookup import LOOKUP
from ..results import Stats
from .decoding import Decoding
from .methods import FIXED_TREE, Method, tree_defaults


class _StopString(MultiTokenEOSCriteria, HostCriterion):
    """Answers for each row. lm-eval's keeps every row going until all have stopped, which inflates counts."""

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        super().__call__(input_ids, scores)
        return torch.tensor(self.done_tracker, device=input_ids.device)


@register_model("poebridge")
class PoeBridgeLM(HFLM):
    """`pretrained` is the target and `draft` the drafter, or "none". "toy" names the bundled ones.

    `options` are the arguments of `fast_generate` from `mixture_weight` to `attention`. Sampling settings
    come from the task, or from lm-eval's `gen_kwargs`. Log-likelihood requests are answered by the target.
    Under `accelerate launch` each process loads both models and takes its share of the problems.
    """

    def __init__(
        self,
        pretrained: str,
        draft: str | None = None,
        method: str = "bridge",
        tokens_per_step: int = 2,
        device: str | None = None,
        dtype: str | None = None,
        draft_device: str | None = None,
        draft_dtype: str | None = None,
        batch_size: int | str = 1,
        max_length: int | None = None,
        draft_quantize: str | None = None,
        quantize: str | None = None,
        chat_template_args: dict[str, Any] | None = None,
        adapter: str | None = None,
        **options: Any,
    ) -> None:
        chosen = Method.named(method, Options(**options), tokens_per_step)
        if draft is None and chosen.uses_drafter:
            raise ValueError(f"method {method!r} needs a drafter: pass draft=NAME")
        if not str(batch_size).isdecimal() or int(batch_size) < 1:
            raise ValueError(f"batch_size must be a positive integer, not {batch_size!r}")

        # A process that finishes early waits for the others, however long their share takes.
        accelerator = Accelerator(kwargs_handlers=[InitProcessGroupKwargs(timeout=timedelta(weeks=1))])
        if accelerator.num_processes > 1:
            if draft_device is not None or device not in (None, accelerator.device.type):
                raise ValueError(
                    "accelerate gives each process its device; leave device and draft_device out"
                )
            device = str(accelerator.device)
        model, tokenizer = load_with_tokenizer(
            presets.target_path(pretrained), device, dtype, quantize=quantize, adapter=adapter
        )
        self.draft_model, self._drafts = LOOKUP, draft is not None
        if draft is not None and draft != presets.NO_DRAFTER:
            path = presets.draft_path(draft)
            self.draft_model = load_draft_model(
                path, draft_device or device, draft_dtype or dtype, quantize=draft_quantize
            ).for_target(model)
        drafter = self.draft_model
        if draft is not None:
            defaults = tree_defaults(
                drafter.spec.defaults((drafter.device.type, model.device.type), FIXED_TREE)
            )
            chosen = Method.named(method, Options(**defaults | options), tokens_per_step)
        if chat_template_args is None:  # a drafter that is trained without thinking turns it off
            chat_template_args = {} if drafter.spec.drafts_thoughts else {"enable_thinking": False}

        # Given a loaded model, HFLM warns that it leaves the processes to us.
        logger = logging.getLogger(HFLM.__module__)
        was_disabled, logger.disabled = logger.disabled, True
        try:
            super().__init__(
                model,
                tokenizer=tokenizer,
                batch_size=batch_size,
                max_length=max_length,
                chat_template_args=chat_template_args,
            )
        finally:
            logger.disabled = was_disabled
        if accelerator.num_processes > 1:
            self.accelerator = accelerator
            self._rank, self._world_size = accelerator.process_index, accelerator.num_processes
        self.use(chosen)

    def use(self, method: Method) -> None:
        """Decode with `method` from now on, and start `stats` afresh."""
        if method.uses_drafter and not self._drafts:
            raise ValueError(f"method {method.name!r} needs a drafter: pass draft=NAME")
        self.method = method
        self.stats: list[Stats] = []  # one for each batch of this process
        self.needs_warm_up = self.device.type == "cuda"
        # One seed for every batch would give their first rows the same random numbers, and so on.
        seed = method.options.seed
        self._seeds = None if seed is None else random.Random(f"{seed}/{self.rank}")

    def get_model_info(self) -> dict[str, Any]:
        """For lm-eval's record of the run. HFLM's would ask the hub about a model that is already loaded."""
        return {"model_dtype": str(self.model.dtype), "method": asdict(self.method)}

    def _model_generate(
        self, context: torch.Tensor, max_length: int, stop: list[str], **settings: Any
    ) -> torch.Tensor:
        batch, width = context.shape
        # A stop that is a special token becomes an end id, which the device checks by itself.
        special = {
            token.content: i for i, token in self.tokenizer.added_tokens_decoder.items() if token.special
        }
        ends = settings.pop("eos_token_id", self.model.generation_config.eos_token_id)
        ends = {
            *([ends] if isinstance(ends, int) else ends or ()),
            *(special[s] for s in stop if s in special),
        }
        strings = [string for string in stop if string not in special]
        seed = None if self._seeds is None else self._seeds.getrandbits(63)

        def generate() -> Any:
            criteria = [_StopString(string, self.tokenizer, width, batch) for string in strings]
            return Decoding(self.model, self.tokenizer, self.draft_model).function(self.method)(
                context,
                seed=seed,
                max_new_tokens=max_length - width,
                eos_token_id=sorted(ends) or None,
                pad_token_id=self.tokenizer.pad_token_id,
                stopping_criteria=StoppingCriteriaList(criteria),
                return_dict_in_generate=True,
                **settings,
            )

        if (
            self.needs_warm_up
        ):  # compiles and captures, off the clock; lm-eval sends the longest prompts first
            generate()
            self.needs_warm_up = False
        output = generate()
        self.stats.append(output.stats)
        return output.sequences
