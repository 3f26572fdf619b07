"""All that knows generate(): the entry points, their arguments, padding and streamers.

A call to `fast_generate` passes through these modules:

    generation     checks the `Options`
    inputs         lets transformers resolve the settings, and makes a `Sequence` of each row
    fallbacks      plans the call, with generate()'s own steps where drafts are not known to be safe
    call           runs it on a `host.lane.Lane`
    delivery       turns chunks into padded output, streamed tokens and stopping decisions

The commands make their sequences from `defaults` instead, and get a batcher from `batching`.
"""
