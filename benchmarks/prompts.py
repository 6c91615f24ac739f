"""Prompts on which drafting helps (code edits) and on which it does not (free chat)."""

_TEMPLATES = (
    """def {name}({items}):
    total = 0
    count = 0
    for {item} in {items}:
        if {item}.{flag}:
            total += {item}.{value}
            count += 1
    average = total / count if count else 0
    return total, count, average""",
    """def {name}({items}, limit):
    chosen = []
    for {item} in {items}:
        if not {item}.{flag}:
            continue
        if {item}.{value} > limit:
            chosen.append({item})
    chosen.sort(key=lambda {item}: {item}.{value})
    return chosen""",
    """def {name}({items}):
    groups = {{}}
    for {item} in {items}:
        key = {item}.{flag}
        if key not in groups:
            groups[key] = []
        groups[key].append({item}.{value})
    return {{key: max(values) for key, values in groups.items()}}""",
    """def {name}(path, {items}):
    written = 0
    with open(path, "w") as file:
        for {item} in {items}:
            if {item}.{flag}:
                file.write(str({item}.{value}))
                written += 1
    print("saved", written, "rows to", path)
    return written""",
)
_SUBJECTS = (
    ("order", "paid", "amount"),
    ("user", "active", "age"),
    ("task", "done", "hours"),
    ("book", "lent", "pages"),
)

CODE_EDIT = [
    "Repeat this code exactly, with the function renamed to process:\n\n"
    + template.format(name="handle", items=f"{item}s", item=item, flag=flag, value=value)
    for item, flag, value in _SUBJECTS
    for template in _TEMPLATES
]
CHAT = [
    f"{request} {subject}."
    for subject in ("a lighthouse", "an old train", "a mountain village", "a street market")
    for request in (
        "Write a short story about",
        "Describe, in vivid detail, a morning at",
        "Write a letter to a friend about your visit to",
        "Explain what a painter might love about",
    )
]
