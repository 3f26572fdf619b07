"""The host's side of decoding, for `fast_generate` and the commands alike. It knows nothing of generate().

planning       picks the method for a workload, and the models for a text's length
engine_cache   lends a kept engine, or builds one from a `models.pair.Pair`
lane           the host's loop on one engine: step, deliver, trace, stop
batcher        gives each sequence that comes its lane, and lets the lanes take turns
"""
