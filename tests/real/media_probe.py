"""Run under a vLLM: fetches images with its own connector, and prints each one's width or error."""

import asyncio
import json
import sys

from vllm.multimodal.media import MediaConnector

from draftgate.engine.tenants.media import restrict_media


def outcome(fetch, url):
    try:
        image = fetch(url)
    except Exception as error:
        return str(error)
    return str(getattr(image, "media", image).width)


if __name__ == "__main__":
    given, loop = json.load(sys.stdin), asyncio.new_event_loop()
    restrict_media(given["allowed"])
    connector = MediaConnector(allowed_media_domains=given["allowed"])
    ways = (
        connector.fetch_image,
        lambda url: loop.run_until_complete(connector.fetch_image_async(url)),
    )
    print(json.dumps([[outcome(fetch, url) for url in given["urls"]] for fetch in ways]))
