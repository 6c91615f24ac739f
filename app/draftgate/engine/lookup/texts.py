"""The requests whose text the scheduler searches, and the copies that it has proposed for them."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

from draftgate.messages.steering import PREDICTION
from draftgate.speculation.lookup.finder import Finder, Match
from draftgate.speculation.lookup.matches import Kind


class Proposal(NamedTuple):
    """A match behind the draft that a request's next step verifies."""

    kind: Kind
    copied: int
    """The tokens that were there to copy, or 0 if the drafter's draft stands."""


class Guess(NamedTuple):
    """A match in a text that a step or two under way will make longer."""

    match: Match
    known: int
    is_sent: bool


@dataclass(slots=True)
class Text:
    request: Any
    finder: Finder
    is_predicted: bool
    proposal: Proposal | None = None
    accepted: int = 0
    rejected: int = 0
    """With `accepted`, of the tokens drafted from its prediction."""

    def settle(self, guess: Guess) -> None:
        """Works out what the workers made of a guess, now that its step's tokens are known."""
        tokens, gained = guess.match.tokens, self.request.num_tokens - guess.known
        if 0 < gained < len(tokens) and tokens[gained - 1] == self.request.all_token_ids[-1]:
            self.proposal = Proposal(guess.match.kind, guess.is_sent * (len(tokens) - gained))


class Texts:
    def __init__(self, scheduler: Any) -> None:
        self.by_id: dict[str, Text] = {}
        self.predicted: set[str] = set()
        self._scheduler = scheduler

    def admit(self, request: Any) -> None:
        """Takes the prediction out of the request: the workers and vLLM's logs never get it."""
        extra = request.sampling_params and request.sampling_params.extra_args
        if isinstance(packed := (extra or {}).pop(PREDICTION, None), bytes):
            finder = Finder(request.all_token_ids[: request.num_prompt_tokens], array("i", packed))
            self.by_id[request.request_id] = Text(request, finder, is_predicted=True)
            self.predicted.add(request.request_id)

    def forget(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            self.by_id.pop(request_id, None)
            self.predicted.discard(request_id)

    def find(self, request: Any, count: int, *, in_own_text: bool) -> Match | None:
        text = self.by_id.get(request.request_id)
        if text is None or text.request is not request:
            text = self.by_id[request.request_id] = Text(request, Finder(()), is_predicted=False)
        text.finder.extend(request.all_token_ids[len(text.finder) :])
        if not (match := text.finder.find(count, in_own_text=in_own_text)):
            return None
        # The placeholder for an image may lie outside the vocabulary.
        size = self._scheduler.vllm_config.model_config.get_vocab_size()
        if max(match.tokens) >= size:
            match = match._replace(tokens=list(takewhile(size.__gt__, match.tokens)))
        return match if match.tokens else None
