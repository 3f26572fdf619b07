"""All that knows generate(): the entry points, their arguments, padding, streamers and the engine cache.

A call to `fast_generate` passes through these modules:

    generation     checks the `Options`
    inputs         lets transformers resolve the settings, and makes a `Sequence` of each row
    engine_cache   lends a kept engine, or builds one from a `models.pair.Pair`
    planning       picks the method, or generate()'s own steps where drafts are not known to be safe
    decode         submits the sequences, and steps the scheduler until all is delivered
    delivery       turns chunks into padded output, streamed tokens and stopping decisions
"""
