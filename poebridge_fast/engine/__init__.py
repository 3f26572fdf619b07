"""Decoding on the device, one file for each method. It knows models only through `interfaces`.

The code uses these words:

    row            one token's place in a pass, or its logits
    node, path     a prefix in the tree, which takes one row; the rows from the root to a node
    chunk          the tokens that a candidate makes in one round
    slot           a sequence's place in the batch
    prefix_len     the cache positions before a pass
    query_len      a pass's real rows
    kv_start       the first cache position that a pass sees; `max_kv_len` bounds the last
    bucket         a length or a count of busy slots, rounded up, so that few graphs serve them all
    draft_left     the positions left in a sequence's drafter pass; it is active while it has some
    truncation     top-k, top-p and min-p
"""
