"""Which values of a config file are text, however much YAML takes them for numbers."""

from draftgate.config.facts import known
from draftgate.config.fields import snake
from draftgate.config.files import Place
from draftgate.config.flags import OWN_OPTIONS, takes_text
from draftgate.config.option_names import all_options, meaning


def is_text(place: Place) -> bool:
    keys = [snake(key) for key in place]
    if keys[0] == "models":
        keys = keys[2:] or ["model"]
        keys = ["drafter", *keys[2:]] if keys[0] == "drafters" else keys
    if keys[-2:-1] == ["env"]:
        return True
    *sections, key = [*keys[:-1], *keys[-1].split(".")]
    if sections in (["engine"], ["drafter", "engine"]):
        # An option that only a newer vLLM knows gets its value as it would on a command line.
        return takes_text(name := meaning(key).name) or name not in all_options()
    if sections in (["drafter"], ["speculative_config"]):
        return any(key in facts.keys and facts.keys[key].type == "text" for facts in known())
    key = key if sections else meaning(key, OWN_OPTIONS).name
    return sections in ([], ["server"], ["capture"]) and takes_text(key)
