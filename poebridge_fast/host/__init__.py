"""The host's side of decoding, for `fast_generate` and the commands alike. It knows nothing of generate().

planning       picks the method for a workload
engine_cache   lends a kept engine, or builds one from a `models.pair.Pair`
batcher        gives each sequence that comes its engine, and lets the engines take turns
"""
