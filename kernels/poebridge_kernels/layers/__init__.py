"""The decoder's layers, but for their matmuls."""
