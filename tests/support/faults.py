"""Stands between the padding adapter and a real runtime, to watch it or to break it."""

import threading


class Tap:
    available = True

    def __init__(self, model, fault=None):
        """`fault(feeds, output)` may raise, or change the output."""
        self._runner, self._fault = model.session.runner, fault
        model.session.runner = self
        self.batches = []
        self.wide = []
        self.open = threading.Event()
        self.open.set()

    def run(self, feeds, *, wide=False):
        self.batches.append(feeds["attention_mask"].sum(axis=1).tolist())
        self.wide.append(wide)
        assert self.open.wait(60)
        output = self._runner.run(feeds, wide=wide)
        if self._fault:
            self._fault(feeds, output)
        return output
