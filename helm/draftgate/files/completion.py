"""`helm test`: asks each model for an answer. Takes the server's address and the models."""

import itertools
import os
import sys

import httpx

address, *models = sys.argv[1:]
# Lines of `KEY [TENANT]`. A tenant may have only some of the models, so each key is tried.
lines = map(str.split, os.environ.get("DRAFTGATE_API_KEY", "").lstrip("\ufeff").splitlines())
keys = [words[0] for words in lines if words and not words[0].startswith("#")]
# A model gets the first that it offers.
REQUESTS: dict[str, dict[str, object]] = {
    "/v1/completions": {"prompt": "Hello", "max_tokens": 16, "temperature": 0},
    "/pooling": {"input": "Hello"},
    "/tokenize": {"prompt": "Hello"},
}

# A certificate names the public host, not the Service.
with httpx.Client(base_url=address, timeout=240, verify=False) as client:
    for model in models:
        for key, (route, request) in itertools.product(keys or [""], REQUESTS.items()):
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            response = client.post(route, json={"model": model, **request}, headers=headers)
            if response.status_code != 404:
                break
        answer = response.json() if response.status_code == 200 else {}
        if not answer or ("choices" in answer and not answer["usage"]["completion_tokens"]):
            sys.exit(f"{model}: status {response.status_code}: {response.text}")
        said = repr(answer["choices"][0]["text"]) if "choices" in answer else "answers"
        print(f"{model}: {said}")
