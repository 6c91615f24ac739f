"""Finding what to copy, in a request's own text and in its prediction."""

import random

import pytest

from draftgate.speculation.lookup.finder import Finder
from draftgate.speculation.lookup.matches import RESUMED, Kind

LENGTH = 8
PASSAGE = list(range(100, 300))


def steps_to_write(answer, finder, in_own_text=True):
    """As an engine would: each step keeps the draft as far as it is right, and adds a token."""
    finder.extend(answer[:1])
    done, steps = 1, 0
    while done < len(answer):
        match = finder.find(LENGTH, in_own_text=in_own_text)
        right = 0
        for drafted, true in zip(match.tokens if match else (), answer[done:], strict=False):
            if drafted != true:
                break
            right += 1
        finder.extend(answer[done : done + right + 1])
        done, steps = done + right + 1, steps + 1
    return steps


EDITS = {
    "a replaced token": (lambda t: [*t[:90], 1, *t[91:]], 1),
    "an insertion": (lambda t: [*t[:90], 1, 2, 3, *t[90:]], 4),
    "a deletion": (lambda t: [*t[:90], *t[96:]], 1),
    "a changed line": (lambda t: [*t[:90], *range(1, 7), *t[99:]], 7),
    "a long deletion": (lambda t: [*t[:60], *t[150:]], 2),
    "a long insertion": (lambda t: [*t[:90], *range(1, 41), *t[90:]], 42),
    "a passage moved back": (lambda t: [*t[100:], *t[:100]], 5),
}


@pytest.mark.parametrize("source", ["prompt", "prediction"])
@pytest.mark.parametrize("name", EDITS)
def test_it_finds_its_place_again_after(name, source):
    edit, new_steps = EDITS[name]
    answer = edit(PASSAGE)
    if source == "prompt":
        steps = steps_to_write(answer, Finder([*PASSAGE, 0])) - 1  # One token is no match.
    else:
        steps = steps_to_write(answer, Finder([0], PASSAGE), in_own_text=False)
    copied = len(set(answer) & set(PASSAGE))
    assert steps <= -(-copied // (LENGTH + 1)) + new_steps


def test_after_a_renamed_word_it_goes_on_in_the_source_and_not_where_that_word_last_stood():
    source = [*PASSAGE[:20], 7, 8, *PASSAGE[20:40], 7, 8, *PASSAGE[40:60]]
    answer = [9 if token == 8 else token for token in source]
    finder = Finder([*source, 0])
    steps_to_write(answer[:44], finder)
    assert finder.find(3, in_own_text=True) == (Kind("lookup", RESUMED), PASSAGE[40:43])


def test_of_lines_that_begin_alike_it_takes_the_next():
    predicted = [token for line in range(30) for token in (*range(10), 100 + line)]
    answer = [*predicted[:115], 99, *predicted[116:]]
    steps = steps_to_write(answer, Finder([50], predicted), in_own_text=False)
    assert steps <= len(answer) // (LENGTH + 1) + 2


def test_a_repetition_is_drafted_past_the_texts_end():
    assert Finder([5, 1, 2, 1, 2]).find(5, in_own_text=True).tokens == [1, 2, 1, 2, 1]


def test_a_prediction_alone_leaves_the_prompt_unsearched():
    assert Finder([1, 2, 3, 1, 2]).find(4, in_own_text=False) is None


@pytest.mark.parametrize("seed", range(200))
def test_whatever_the_text_a_draft_stands_in_its_source_after_as_much_as_it_claims(seed):
    dice = random.Random(seed)

    def some(most):
        return dice.choices([-5, 0, 1, 2, 0xD800][dice.randrange(2) :], k=dice.randrange(most))

    def spelt(tokens):
        return "".join(chr(token if token >= 0 else 0x10FFFF) for token in tokens)

    text, prediction = some(30), some(40)
    finder = Finder(text, prediction)
    for _ in range(30):
        match = finder.find(count := dice.randint(1, 6), in_own_text=True)
        if match:
            source = spelt(text if match.kind.source == "lookup" else prediction)
            assert 0 < len(match.tokens) <= count and chr(match.tokens[0]) in source
            if RESUMED < match.kind.size < 8:
                assert spelt([*text[-match.kind.size :], match.tokens[0]]) in source
        added = (match.tokens if match and dice.random() < 0.6 else []) + some(3)
        finder.extend(added)
        text += added
