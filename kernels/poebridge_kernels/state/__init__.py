"""What the end of a round changes: the text, the state table and the cache."""
