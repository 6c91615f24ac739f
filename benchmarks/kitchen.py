"""Another narrow workload: home cooks' questions, from twelve templates."""

import random

_TEMPLATES = (
    "How do I make {dish} for {people} people?",
    "What can I use instead of {food} in {dish}?",
    "How long should I cook {food} for {dish}, if I have {minutes} minutes?",
    "Give me a quick recipe with {food} and {other}.",
    "Can I freeze {dish} that has {food} in it?",
    "My {dish} with {food} came out too salty. How do I save it?",
    "What goes well with {dish} at a dinner for {people}?",
    "How do I store {food} and {other} so that they stay fresh?",
    "Is {dish} healthy if I add {food}?",
    "What is the best way to prepare {food} in {minutes} minutes?",
    "List the ingredients of {dish} with {food}.",
    "Why does my {dish} burn after {minutes} minutes, and how do I prevent it?",
)
_DISHES = (
    *("lasagna", "fried rice", "tomato soup", "a curry", "risotto", "an omelette", "chili"),
    *("a stew", "pancakes", "a stir-fry", "pizza", "a casserole", "tacos", "ramen", "a quiche"),
)
_FOODS = (
    *("mushrooms", "chicken", "spinach", "tofu", "salmon", "potatoes", "lentils", "garlic"),
    *("carrots", "beef", "cheese", "onions", "shrimp", "broccoli", "eggs", "chickpeas", "peppers"),
)


def questions(count: int) -> list[str]:
    """All different, and 2,500 at most."""
    dice = random.Random(0)
    found: dict[str, None] = {}
    while len(found) < count:
        (food, other), dish = dice.sample(_FOODS, 2), dice.choice(_DISHES)
        numbers = {"people": dice.randrange(2, 21), "minutes": dice.randrange(10, 91, 5)}
        found[dice.choice(_TEMPLATES).format(food=food, other=other, dish=dish, **numbers)] = None
    return dice.sample(list(found), count)
