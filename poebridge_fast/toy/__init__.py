"""A toy target and its drafters, which solve small word problems, for use with no network.

They know the few dozen words of `problems.py` and nothing else.
In a clone, `python -m bench.toy.train` makes them.

`TARGET` is the folder of a Qwen2 checkpoint, and `DRAFT` that of a Dream checkpoint. Each has 330,000
parameters in three layers. `BLOCK_DRAFT` is a DFlash drafter with two layers and blocks of 16, and
`DSPARK_DRAFT` adds a Markov head of rank 32 to it. `EXAMPLE` is a question that they can answer.

The pair tests the method's logic. It predicts neither the accuracy nor the speed of real models. These
commands wrote docs/results/toy-*.json, on one thread of an AMD EPYC. Add `--dtype float32 --backend torch`
and an `--output` to repeat them. Accuracy and tokens a round then repeat exactly, but speeds vary up to
2.5-fold.

    methods     poebridge eval --limit 1000
    weight      poebridge sweep --limit 300 --mixture-weight 0.3 0.6 0.8 0.9 0.95 0.98
    candidates  poebridge sweep --limit 300 --mixture-weight 0.95 --n-parallel-samples 1 2 4 8 16
                    --ladder mixed uniform --selection resample logit_gap --baselines speculative
    window      poebridge sweep --limit 200 --mixture-weight 0.3 --n-parallel-samples 4
                    --verify-window-size 2 4 8 16 32 64 auto --baselines target

These findings of the paper reproduce:

- At its settings the bridge solves 100% of the problems, as the target does. The drafter alone solves 57%.
- Accuracy collapses at a high w, although later than in the paper: from 0.95 rather than 0.9.
- Selection restores accuracy there. At w=0.95 it rises from 70% at K=1 to 96% at K=8, and no further. The
  released code's rule, "logit_gap", peaks at K=4, and trails resampling by 22 points at K=16.
- Mixed temperatures probably help. With resampling they lead by 4 to 5 points from K=4 on, but the intervals
  overlap. With "logit_gap" they score lower.
- A bounded window saves work. Tokens a round level off at W=16, and the window changes no score.

These do not:

- Tokens a round hardly rise with w: from 7.6 at w=0 to 7.8 at w=0.9, where the paper has 4.9 and 15.6. A
  likely reason is that this target is nearly certain of everything but the phrasing, so there are few near
  misses.
- The bridge runs at 0.3 times the target's speed, and 1.8 times the drafter's, where the paper has 2 and 5.
  Extra rows are cheap only if a pass is bound by reading the weights, and at this size it is not.
"""

from pathlib import Path

DRAFT = str(Path(__file__).with_name("draft"))
BLOCK_DRAFT = str(Path(__file__).with_name("block"))
DSPARK_DRAFT = str(Path(__file__).with_name("dspark"))
TARGET = str(Path(__file__).with_name("target"))
EXAMPLE = (
    "Mia has 9 pens. On Monday she sells 7. On Tuesday she loses 2. On Wednesday she wins 5."
    " On Thursday she wins 3. How many now?"
)
MAX_NEW_TOKENS = 72
