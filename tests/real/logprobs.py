"""Requests for the logprobs of named tokens, and a stream of top logprobs beside them."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

ASKED = {"temperature": 0, "max_tokens": 8}
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


def events(response):
    for line in response.raise_for_status().iter_lines():
        if line.startswith("data: {"):
            yield json.loads(line.removeprefix("data: "))


def positions(answer):
    """Each token of an answer or of an event, with the logprobs that came beside it."""
    assert "choices" in answer, answer
    logprobs = answer["choices"][0]["logprobs"] or {"content": []}
    if "content" not in logprobs:
        return list(zip(logprobs["tokens"], logprobs["top_logprobs"], strict=True))
    return [
        (each["token"], {top["token"]: top["logprob"] for top in each["top_logprobs"]})
        for each in logprobs["content"]
    ]


def named(gateway, model, prompt, letters, route=COMPLETIONS, stream=False):
    body = ASKED | {"model": model, "logprob_token_ids": list(letters.encode()), "stream": stream}
    if route == CHAT:
        body |= {"messages": [{"role": "user", "content": prompt}], "logprobs": True}
    else:
        body |= {"prompt": prompt, "logprobs": 1}
    response = gateway.http.post(route, json=body)
    answers = events(response) if stream else [response.json()]
    found = [position for answer in answers for position in positions(answer)]
    assert len(found) == ASKED["max_tokens"]
    return found


@contextlib.contextmanager
def bystander(gateway, model, prompt, top):
    """Streams while the block runs. Yields the list that its positions are added to."""
    body = ASKED | {"model": model, "prompt": prompt, "logprobs": top, "max_tokens": 900}
    done = threading.Event()
    with gateway.http.stream("POST", COMPLETIONS, json=body | {"stream": True}) as response:
        coming = events(response)
        found = positions(next(coming))

        def read():
            for event in coming:
                found.extend(positions(event))
                if done.is_set():
                    return

        with ThreadPoolExecutor(1) as pool:
            reading = pool.submit(read)
            try:
                yield found
            finally:
                done.set()
            reading.result()
