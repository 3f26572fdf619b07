"""Training the bundled toy models: `python -m bench.toy.train OUTPUT`."""
