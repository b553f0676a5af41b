"""In a module of their own, so that `berth --help` imports nothing heavy."""

HELD_OUT_SHARE = 0.1
EPOCHS = 3.0
LEARNING_RATE = 5e-5
