"""Turns prompts into the requests that every engine is sent."""

import secrets
import sys
from dataclasses import dataclass

from draftgate.errors import ConfigError
from draftgate.measuring.client import Body, Client, Refused, in_streams
from draftgate.prompts.records import Prompt, as_messages

DEFAULT_MAX_TOKENS = 256
_LEAST_ROOM = 8
# Only a generation shows whether the server takes these: tools need a parser, for one.
_MAY_BE_REFUSED = ("tools", "thinking_token_budget")


@dataclass(frozen=True)
class Request:
    place: str
    body: Body
    room: int
    """The tokens that the context has left after the prompt."""

    def limited(self, max_tokens: int, **more: object) -> "Request":
        limit = min(self.body["max_tokens"], max_tokens, self.room)
        body = {**self.body, "max_tokens": limit, **more}
        if isinstance(least := body.get("min_tokens"), int):
            body["min_tokens"] = min(least, limit)
        return Request(self.place, body, self.room)


@dataclass(frozen=True)
class Defaults:
    """For the prompts that do not say."""

    raw: bool = False
    temperature: float = 0
    max_tokens: int = DEFAULT_MAX_TOKENS


@dataclass(frozen=True)
class Screening:
    """What the baseline made of the prompts."""

    has_chat_template: bool
    rooms: list[int]
    notes: list[str]

    def requests(self, prompts: list[Prompt], defaults: Defaults) -> list[Request]:
        return [
            Request(prompt.place, to_body(prompt, defaults, self.has_chat_template), room)
            for prompt, room in zip(prompts, self.rooms, strict=True)
            if room >= _LEAST_ROOM
        ]


async def has_chat_template(client: Client) -> bool:
    try:
        await client.room({"messages": as_messages("Hello")})
    except Refused:
        return False
    return True


async def screen(client: Client, prompts: list[Prompt], defaults: Defaults) -> Screening:
    """Finds the prompts that the model cannot take, so that none fails in mid-run."""
    has_template = await has_chat_template(client)
    faults: list[str] = []

    async def room(prompt: Prompt) -> int:
        try:
            left = await client.room(body := to_body(prompt, defaults, has_template))
            if left >= _LEAST_ROOM and any(key in body for key in _MAY_BE_REFUSED):
                await client.answer({**body, "max_tokens": 1, "min_tokens": 0})
        except Refused as error:
            faults.append(f"{prompt.place}: {error}")
            return 0
        if left < _LEAST_ROOM:
            faults.append(f"{prompt.place}: it leaves no room in the context (max_model_len)")
        return left

    rooms = await in_streams(8, room, prompts)
    if len(faults) == len(prompts):
        raise ConfigError(f"the model can take none of the prompts. The first, {faults[0]}")
    notes = []
    if faults:
        notes.append(f"{len(faults)} of {len(prompts)} prompts are left out, such as {faults[0]}")
    if not has_template and not defaults.raw:
        notes.append("The model has no chat template, so it continues each prompt as raw text.")
    return Screening(has_template, rooms, notes)


def take(requests: list[Request], start: int, count: int) -> list[Request]:
    """`count` requests from `start`, round the list. None finds what another run or lap cached."""
    salt = secrets.token_hex(8)
    taken = []
    for offset in range(count):
        request = requests[(start + offset) % len(requests)]
        lap = offset // len(requests)
        taken.append(request.limited(request.room, cache_salt=f"{salt}-{lap}"))
    return taken


def as_sent(prompt: Prompt, raw: bool, temperature: float, max_tokens: int | None) -> Body:
    """What `tune` sends with these options, to a model with a chat template and room for it."""
    defaults = Defaults(raw, temperature, max_tokens or DEFAULT_MAX_TOKENS)
    [request] = Screening(True, [sys.maxsize], []).requests([prompt], defaults)
    return request.limited(max_tokens or request.room).body


def to_body(prompt: Prompt, defaults: Defaults, has_chat_template: bool) -> Body:
    raw = prompt.raw or defaults.raw or not has_chat_template
    if raw and isinstance(prompt.content, str):
        content: Body = {"prompt": prompt.content}
    else:
        content = {"messages": as_messages(prompt.content)}
    unsaid = {"temperature": defaults.temperature, "max_tokens": defaults.max_tokens}
    return {**content, **unsaid, **prompt.settings}
