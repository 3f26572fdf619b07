"""Our decoder: the pass, its layers and their state."""
