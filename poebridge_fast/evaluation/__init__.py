"""Accuracy and speed on lm-evaluation-harness tasks. Needs the `eval` extra.

Importing `poebridge_fast.evaluation.harness` registers the lm-eval model "poebridge".

    import lm_eval
    import poebridge_fast.evaluation.harness

    lm_eval.simple_evaluate(
        model="poebridge",
        model_args="pretrained=TARGET,draft=DRAFTER,mixture_weight=0.3,n_parallel_samples=4",
        tasks=["gsm8k"],
        gen_kwargs={"do_sample": True, "temperature": 0.2, "top_p": 0.95, "top_k": 0},
        apply_chat_template=True,
    )

`model_args` also takes `method`, `tokens_per_step`, `device`, `dtype`, `draft_device`, `draft_dtype`,
`quantize`, `draft_quantize`, `max_length` and `fast_generate`'s own options. Sampling follows the task, and
most tasks are greedy. Greedy decoding runs one candidate, so pass `gen_kwargs` to sample.

`poebridge eval` and `poebridge sweep` use seed 0 and the paper's sampling for every method instead:
temperature 0.2, top-p 0.95, no top-k and no penalty. `methods` describes what they run, and `report` their
table. For several GPUs, run `accelerate launch --multi_gpu -m poebridge_fast eval ...`; that is tested only
with two CPU processes.

Any flag overrides a --preset. These are the presets:

- toy: 200 of the bundled pair's 1,000 held-out problems.
- gsm8k and math: GSM8K's test set, and 215 problems from each of MATH's seven subjects. The target is
  Qwen2.5-Math-7B-Instruct, and `scoring` reads the last boxed answer.
- humaneval and mbpp: the target is Qwen2.5-Coder-7B-Instruct, and `code_tasks` runs the answer.

The last four use Dream-v0-Instruct-7B as the drafter, the chat template, no worked examples and up to 2,048
tokens. They have never been run on their data or models; the tests score scripted answers to made-up
problems. They differ from the paper's released scripts, which:

- name Qwen2.5-Math-7B-Instruct as the target of all four tasks;
- give PoE-Bridge 1,024 tokens for HumanEval and 256 for MBPP;
- word the system prompt differently, and do not tell the target alone to box its answer;
- score maths by regular expressions and exact match, and fall back on the last number in GSM8K;
- cut a maths answer at any "Question:" or "Problem:", even inside a line;
- score code as lm-eval does, which cuts a HumanEval answer at a second function and omits MBPP's set-up code.

For comparison, these are the paper's figures, from a published summary of its main table. Each is accuracy in
% / tokens a second, on one A100 in bfloat16 at batch size 1. We have not measured them.

                                  GSM8K       MATH       HumanEval  MBPP
    Dream 7B, 2 tokens a step     72.0 / 26   27.9 / 29  47.6 / 17  55.9 / 8
    Qwen2.5 7B                    95.5 / 49   76.3 / 47  83.5 / 46  75.9 / 47
    PoE-Bridge, K=1               95.2 / 104  73.9 / 99  80.7 / 85  72.2 / 80
    PoE-Bridge, K=4               95.3 / 101  74.4 / 95  79.5 / 76  73.2 / 72
"""
