"""Streams of every kind, read with the openai and anthropic clients, which check their order.

Each gives what its client saw, without what differs between any two answers.
"""

import json

import anthropic

from tests.tiny import actor

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WORDS = {
    "type": "array",
    "items": {"type": "string", "minLength": 4, "maxLength": 6},
    "minItems": 3,
}
TOKENS = 26


def completion(gateway, prompt, model="m", **extra):
    stream = gateway.client().completions.create(
        model=model,
        prompt=prompt,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"max_tokens": TOKENS, "temperature": 0, "return_token_ids": True} | extra,
    )
    chunks, seen = list(stream), {}
    assert len({(chunk.id, chunk.created) for chunk in chunks}) == 1
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        own = seen.setdefault(choice.index, {"text": "", "ids": [], "ends": [], "logprobs": []})
        own["text"] += choice.text
        own["ids"] += choice.token_ids
        own["ends"] += [choice.finish_reason] * bool(choice.finish_reason)
        if ranked := choice.logprobs:
            values = (value and round(value, 2) for value in ranked.token_logprobs)
            own["logprobs"] += zip(ranked.tokens, values, ranked.text_offset, strict=True)
    usage = chunks[-1].usage
    details = usage.completion_tokens_details
    predicted = bool(details and details.accepted_prediction_tokens)
    return seen | {"usage": (usage.prompt_tokens, usage.completion_tokens, predicted)}


def chat(gateway, prompt, **fields):
    tool = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
    with gateway.client().chat.completions.stream(
        model="m",
        messages=[{"role": "user", "content": prompt}],
        temperature=1,  # vLLM takes no `n` at 0. The script leaves no choice anyway.
        tools=[tool],
        stream_options={"include_usage": True},
        **fields,
    ) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        final = stream.get_final_completion()
    assert len({(chunk.id, chunk.created) for chunk in chunks}) == 1
    ends = sorted(c.index for chunk in chunks for c in chunk.choices if c.finish_reason)
    assert ends == list(range(fields.get("n", 1)))
    seen = []
    for choice in final.choices:
        [call] = choice.message.tool_calls
        assert call.id.count("tool") == 1
        ranked = choice.logprobs.content if choice.logprobs else ()
        seen += [
            choice.message.reasoning,
            choice.message.content,
            json.loads(call.function.arguments),
        ]
        seen += [choice.finish_reason, [(each.token, each.bytes) for each in ranked]]
    return [*seen, final.usage.prompt_tokens, final.usage.completion_tokens]


def response(gateway, prompt):
    tool = {"type": "function", "name": "weather", "parameters": SCHEMA}
    fields = {"model": "m", "input": prompt, "temperature": 0, "tools": [tool]}
    with gateway.client().responses.stream(**fields) as stream:
        events = list(stream)
        final = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[0].response.id == final.id
    items = [event.item.id for event in events if event.type == "response.output_item.added"]
    assert [e.item.id for e in events if e.type == "response.output_item.done"] == items
    assert {event.item_id for event in events if hasattr(event, "item_id")} == set(items)

    def text(kind):
        return "".join(event.delta for event in events if event.type == f"response.{kind}.delta")

    seen = [
        text("reasoning_text"),
        text("output_text"),
        json.loads(text("function_call_arguments")),
    ]
    return [*seen, final.output_text, final.usage.input_tokens, final.usage.output_tokens]


def message(gateway, prompt):
    client = anthropic.Anthropic(base_url=gateway.url, api_key="none", max_retries=0)
    with client.messages.stream(
        model="m",
        max_tokens=2 * actor.TOKENS,
        messages=[{"role": "user", "content": prompt}],
        tools=[{"name": "weather", "input_schema": SCHEMA}],
        extra_body={"temperature": 0},
    ) as stream:
        final = stream.get_final_message()
    thinking, speech, call = final.content
    usage = final.usage.input_tokens, final.usage.output_tokens
    return [thinking.thinking, speech.text, call.input, final.stop_reason, usage]
