"""From rows of logits to tokens and weights. No kernel here writes a probability tensor."""
