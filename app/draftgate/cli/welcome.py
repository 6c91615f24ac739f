"""What `serve` prints when it is ready."""

import json
import shlex
from collections.abc import Collection

from draftgate.config.schema import Server

# Most of the answer repeats the prompt, so even the simplest drafter helps.
EXAMPLE_PROMPT = """\
Repeat this code exactly, with the function renamed to summarize:

def stats(orders):
    total = 0
    count = 0
    for order in orders:
        if order.paid:
            total += order.amount
            count += 1
    average = total / count if count else 0
    return total, count, average"""


def welcome(
    url: str,
    model: str,
    settings: Server,
    *,
    needs_key: bool,
    tasks: Collection[str] = ("generate",),
) -> str:
    body = {
        "model": model,
        "temperature": 0,
        "max_tokens": 100,
        "messages": [{"role": "user", "content": EXAMPLE_PROMPT}],
    }
    curl = "curl -s" + (f" --unix-socket {shlex.quote(settings.uds)}" if settings.uds else "")
    key = ' -H "Authorization: Bearer $DRAFTGATE_API_KEY"' * needs_key
    if "generate" not in tasks:
        listing = shlex.quote(f"{url}/admin/models")
        said = f"Ready. The status page is at {url}/. Each model's `routes`:"
        return f"\n{said}\n\n{curl} {listing}{key}\n"
    chat, metrics = shlex.quote(f"{url}/v1/chat/completions"), shlex.quote(f"{url}/metrics")
    figures = "proposal_gain_ratio|acceptance_rate|mean_accepted_length|output_tokens_per_second"
    return (
        f"\nReady. The status page is at {url}/. Try it:\n\n"
        f"{curl} {chat}{key} -w '\\n' -d {shlex.quote(json.dumps(body))}\n\n"
        "Then see what the drafter did. With a gain ratio above 1, you are faster:\n\n"
        f"{curl} {metrics} | grep -E '^draftgate_({figures})'\n"
    )
