"""Drafting with no weights: from matches in the text, and from the rows that the target has scored."""
