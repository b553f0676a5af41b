"""Berth with no server: what `berth.load` and the commands that read files stand on."""
