"""From a prompt and its settings to a `Sequence`, for the server, prompt files and the terminal."""
