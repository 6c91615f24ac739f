"""A narrow workload: customers' questions to a shop's support desk, from twelve templates."""

import random

_TEMPLATES = (
    "My {product} arrived damaged {when}. How do I get a replacement?",
    "I ordered a {product} {when} and it has not arrived. Where is my order {order}?",
    "How do I return the {product} that I bought {when}?",
    "I was charged twice for my {product}, order {order}. Can I have a refund?",
    "Can I change the delivery address of order {order} to my office in {city}?",
    "Does the {product} come with a warranty, and how do I claim it in {city}?",
    "Please cancel order {order}. I no longer need the {product}.",
    "The {product} that I got {when} is the wrong colour. Can I exchange it?",
    "How long does it take to ship a {product} to {city}?",
    "I forgot my password and cannot see order {order}. How do I reset it?",
    "My discount code did not work on the {product} {when}. What should I do?",
    "The {product} stopped working {when}. How can I fix it?",
)
_PRODUCTS = (
    *("kettle", "laptop", "desk lamp", "backpack", "coffee maker", "keyboard", "rain jacket"),
    *("blender", "monitor", "office chair", "tent", "camera", "toaster", "printer", "watch"),
)
_WHEN = ("yesterday", "last week", "on Monday", "two days ago", "last month", "this morning")
_CITIES = ("Lisbon", "Denver", "Osaka", "Nairobi", "Leeds", "Toronto", "Perth", "Munich")


def questions(count: int) -> list[str]:
    """All different. A longer list begins with the shorter."""
    dice = random.Random(0)
    found: dict[str, None] = {}
    while len(found) < count:
        product, when, city = map(dice.choice, (_PRODUCTS, _WHEN, _CITIES))
        slots = {
            "product": product,
            "when": when,
            "city": city,
            "order": dice.randrange(1000, 9999),
        }
        found[dice.choice(_TEMPLATES).format(**slots)] = None
    return list(found)
