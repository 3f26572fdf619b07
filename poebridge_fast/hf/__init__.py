"""All that knows generate(): the entry points, their arguments, padding, streamers and the engine cache."""
