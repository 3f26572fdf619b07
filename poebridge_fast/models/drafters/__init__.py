"""Drafters: what `load_draft_model` returns, and how each kind proposes logits."""
