"""`helm test`: asks each model for a completion. Takes the server's address and the models."""

import os
import sys

import httpx

address, *models = sys.argv[1:]
key = os.environ.get("DRAFTGATE_API_KEY", "").strip()
headers = {"Authorization": f"Bearer {key}"} if key else {}

# A certificate names the public host, not the Service.
with httpx.Client(base_url=address, headers=headers, timeout=240, verify=False) as client:
    for model in models:
        request = {"model": model, "prompt": "Hello", "max_tokens": 16, "temperature": 0}
        response = client.post("/v1/completions", json=request)
        if response.status_code != 200 or not response.json()["usage"]["completion_tokens"]:
            sys.exit(f"{model}: status {response.status_code}: {response.text}")
        print(f"{model}: {response.json()['choices'][0]['text']!r}")
