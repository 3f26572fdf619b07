"""The decoder's layers, but for their matrix products."""
