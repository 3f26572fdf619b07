"""Reading a checkpoint's files, checking them, and loading a model from them."""
