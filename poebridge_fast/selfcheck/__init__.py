"""Checks that the ops and the engine compute the right thing, for `poebridge doctor` and the tests."""
