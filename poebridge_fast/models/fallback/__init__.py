"""A model's own forward, and the choice between that and our decoder."""
