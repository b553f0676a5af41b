"""Berth with no server: the base of `berth.load`, `berth predict` and `berth evaluate`."""
