"""Traffic for a trial of two heads, and its verdict."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.harness import wait_for
from tests.tiny import ALPHABET, greedy_text


@contextlib.contextmanager
def traffic(gateway, opening="", lengths=(20,), count=8):
    """Fails at its end if any answer was wrong, or any request failed."""
    done, numbers = threading.Event(), itertools.count()

    def ask():
        while not done.is_set():
            number = next(numbers)
            prompt, tokens = (
                opening + ALPHABET[0 if opening else number % 26 : number % 26 + 1],
                lengths[number % len(lengths)],
            )
            assert gateway.text(prompt, tokens) == greedy_text(prompt, tokens)

    with ThreadPoolExecutor(count) as pool:
        streams = [pool.submit(ask) for _ in range(count)]
        try:
            yield
        finally:
            done.set()
        for stream in streams:
            stream.result()


def updates(gateway):
    return gateway.model()["updates"]


def verdict(gateway, name):
    def found():
        return next((e for e in updates(gateway)["history"] if e["revision"] == name), None)

    return wait_for(found, timeout=400)
