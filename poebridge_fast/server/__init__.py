"""`poebridge serve`: OpenAI's API. HTTP has a thread of its own, and the main thread runs the engine."""
