"""Steady requests in the background, while a test changes something under them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

_MOST_REQUESTS_EACH = 20_000


@contextmanager
def traffic(server, route, body, clients=4):
    """Yields the list that replies are added to."""
    replies, stop = [], threading.Event()

    def client():
        for _ in range(_MOST_REQUESTS_EACH):
            replies.append(server.post(route, json=body))
            if stop.wait(0.005):
                return

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client) for _ in range(clients)]
        try:
            yield replies
        finally:
            stop.set()
        for future in running:
            future.result()
