"""From rows of logits to tokens and weights. No kernel here writes a probability tensor.

A tile is a run of a row's logits, and a sweep is a kernel that reads whole rows once.

    step        kernel                 reads                               writes
    draft       draft_sweep            the drafter's rows, once for all K  each tile's maximum and sum
                draft_draw             those, and one tile                 a token, from one uniform
    verify      bridge_sweep           both models' rows                   tile statistics of b and p
                bridge_finalize        those, and the drafts' logits       RowStats, log b and log p
                residual, correct      the K rejected rows                 chunks and weights
    build_tree  top_tokens             the tiles with a likely token       each position's likeliest
                build_tree             those or recycled rows; the match   the tree
    walk        walk_sweep             each node's rows, once for all K    tile statistics of b and p
                walk_draw              those, and one tile                 every draw at every node
                walk_follow            the draws along each path           chunks and weights

Truncation searches within a row's own program if at most 64 tiles are live. Otherwise `spread` searches, and
the drawing kernel runs again for that row. Top-k always stays in one program, with at most 44 passes over
about k tiles.
"""
