"""The scheduler's side of lookup: it decides what is copied, and has the copies made.

Under Model Runner V1 without async scheduling it knows every token, so it replaces the drafts
itself, each at a length of its own. Otherwise the drafts never leave the device, and the batch
shares a length. The workers then merge into them what vLLM's GPU lookup finds, under V2, and our
hints: what should follow a request's text as of a step or two ago.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from draftgate.engine.length import readings
from draftgate.engine.length.readings import Batch, Decoding
from draftgate.engine.lookup.rows import Rows, read_rows
from draftgate.engine.lookup.texts import Guess, Proposal, Texts
from draftgate.messages.launch import LookupState
from draftgate.messages.steering import ORDER, PREDICTION, Hint, LengthSettings, LookupOrder
from draftgate.speculation.lookup.matches import NO_MATCH, SIZES, Kind, kind_of
from draftgate.speculation.lookup.policy import Choice, Policy, at_fixed_length
from draftgate.speculation.lookup.rates import NO_LEAD, Lead, Outlook, lead_of

_NO_HOOK = "this vLLM's model runner has no way to take copied drafts that draftgate knows"
_RAY = "workers that Ray starts may miss draftgate's settings, and all must draft alike"
_FIXED = "the length is fixed, and the drafter does not say `lookup: true`"
_OFF = "the drafter says `lookup: false`"
_ITSELF = "the drafter is a lookup itself"


class Plan(NamedTuple):
    """What is drafted after one step."""

    head: int
    longest: int
    choice: Choice
    is_auto: bool
    in_own_text: bool
    leads: Mapping[str, Lead]
    """What was known of each request when the length was set."""
    guesses: dict[str, Guess]


class Copying:
    def __init__(self, scheduler: Any, settings: LengthSettings) -> None:
        self.obstacle = settings.no_copies
        self.policy = Policy(settings.lengths) if len(settings.candidates) > 1 else None
        self.plan: Plan | None = None
        """For the step that was scheduled last. None while there is nothing to copy from."""
        self._scheduler, self._lookup = scheduler, settings.lookup
        is_declined = settings.lookup is False and self.policy
        self._why_off = _ITSELF if settings.is_lookup else _OFF if is_declined else _FIXED
        self._texts, self._outlook = Texts(scheduler), Outlook()
        self._leads: dict[str, Lead] = {}
        self._runner = readings.runner(scheduler)
        self._replaces = self._runner == "v1"
        self._confirmed = self._replaces
        self._last = Choice({}, 0)
        if not self._replaces and readings.runs_on_ray(scheduler):
            self.obstacle = self.obstacle or _RAY

    def admit(self, request: Any) -> None:
        self._texts.admit(request)

    def stop(self, reason: str) -> None:
        self.obstacle, self.plan = self.obstacle or reason, None

    def state(self, is_auto: bool) -> LookupState:
        on = self._in_own_text(is_auto)
        lengths = self._last.lengths
        own = {size: lengths[kind] for size in SIZES if (kind := Kind("lookup", size)) in lengths}
        return LookupState(
            on=on,
            takes_predictions=not self.obstacle,
            reason=self.obstacle or (None if on else self._why_off),
            shortest_match=min(own) if on and own else None,
            length=max(own.values()) if on and own else None,
        )

    def choose(self, requests: int, head: int, *, is_auto: bool) -> int:
        """Makes the step's plan, and returns the length that the workers are to draft."""
        self.plan, in_own_text = None, self._in_own_text(is_auto)
        if self.obstacle or not (in_own_text or self._texts.predicted):
            return head
        # Workers that follow no order have nothing longer.
        longest = head
        if is_auto and self._confirmed:
            longest = max(head, readings.longest_draft(self._scheduler, requests))
        choice = at_fixed_length(head)
        if self.policy and is_auto and not self._replaces:
            leads = Counter(self._leads.values())
            leads[NO_LEAD] += max(0, requests - len(self._leads))
            expected = self._outlook.expect(+leads)
            share = requests / (sum(expected.values()) or 1)
            matches = {kind: count * share for kind, count in expected.items()}
            choice = self.policy.choose_shared(matches, head, longest)
        self.plan = Plan(head, longest, choice, is_auto, in_own_text, self._leads, {})
        return choice.length

    def scheduled(self, output: Any) -> None:
        """Attaches the order to the step."""
        if (plan := self.plan) and output.num_scheduled_tokens:
            if self._replaces:
                setattr(output, ORDER, LookupOrder(plan.head, None, None, plan.is_auto))
            else:
                self._order(plan, output)
        self._texts.forget(output.finished_req_ids)
        if self._leads and (gone := output.finished_req_ids):
            self._leads = {key: lead for key, lead in self._leads.items() if key not in gone}

    def _order(self, plan: Plan, output: Any) -> None:
        self._note(plan.choice)
        lengths, hints = plan.choice.lengths, dict[str, Hint]()
        searches = plan.in_own_text and self._runner == "v2"
        sizes = sum(1 << n for n in range(SIZES[-1] + 1) if kind_of("lookup", n) in lengths)
        order = LookupOrder(plan.head, sizes if searches else None, hints, plan.is_auto)
        setattr(output, ORDER, order)
        here, scheduled = plan.in_own_text and not searches, output.num_scheduled_tokens
        # Enough for the two steps under way, and a whole draft after them.
        count = 3 * (self._scheduler.num_spec_tokens + 1)
        for key in scheduled if here else scheduled.keys() & self._texts.predicted:
            request = self._scheduler.requests[key]
            if request.is_prefill_chunk or not request.sampling_params:
                continue
            if match := self._texts.find(request, count, in_own_text=here):
                plan.guesses[key] = Guess(match, request.num_tokens, match.kind in lengths)
                if match.kind in lengths:
                    hints[key] = Hint(request.num_tokens, match.tokens)

    def replace(self, request_ids: list[str], drafts: list[list[int]]) -> None:
        """Puts the copies among the drafts that the workers have sent, where those are real."""
        if not (self._replaces and (plan := self.plan)):
            return
        found = {}
        for index, key in enumerate(request_ids):
            request = self._scheduler.requests.get(key)
            drafts[index] = drafts[index][: plan.head]
            is_searched = plan.in_own_text or key in self._texts.predicted
            if plan.longest and request and is_searched and readings.awaits_draft(request):
                found[index] = self._texts.find(request, plan.longest, in_own_text=plan.in_own_text)
        choice = plan.choice
        if self.policy and plan.is_auto:
            matches: Counter[Kind] = Counter(match.kind for match in found.values() if match)
            matches[NO_MATCH] = len(request_ids) - matches.total()
            choice = self.policy.choose_each(+matches, plan.head, plan.longest)
        self._note(choice)
        for index, match in found.items():
            if match:
                copy = match.tokens[: choice.lengths.get(match.kind, 0)]
                drafts[index] = copy or drafts[index]
                self._texts.by_id[request_ids[index]].proposal = Proposal(match.kind, len(copy))

    def is_copied(self, request_id: str) -> bool:
        """Whether `replace` has given the request its draft."""
        text = self._texts.by_id.get(request_id)
        return bool(self._replaces and text and text.proposal and text.proposal.copied)

    def ended(
        self, batch: Batch, decoding: Decoding, result: Any, drafted: Plan | None, plan: Plan | None
    ) -> Rows | None:
        """`drafted` is the plan that made the step's drafts, and `plan` that for the next ones.

        Returns None where no lookup had a part in the step.
        """
        if plan and not self._confirmed and readings.has_sampled(result):
            report = readings.worker_report(result)
            self._confirmed = bool(report and report.merges)
            self.obstacle = None if self._confirmed else _NO_HOOK
        rows = None
        if drafted and decoding.ids:
            matches = readings.worker_matches(result)
            rows = read_rows(batch, decoding, drafted.head, matches, self._texts)
            if self.policy and drafted.is_auto:
                self._learn(self.policy, rows, decoding.ids, drafted.leads)
        for key, guess in plan.guesses.items() if plan and self._confirmed else ():
            if text := self._texts.by_id.get(key):
                text.proposal = None
                text.settle(guess)
        return rows

    def tell_clients(self, outputs: Mapping[int, Any]) -> None:
        """Adds to each output of a request with a prediction how that has fared."""
        for batch in outputs.values() if self._texts.predicted else ():
            for output in batch.outputs:
                if (text := self._texts.by_id.get(output.request_id)) and text.is_predicted:
                    counts = {PREDICTION: f"{text.accepted} {text.rejected}"}
                    output.trace_headers = {**(output.trace_headers or {}), **counts}

    def _learn(
        self, policy: Policy, rows: Rows, ids: list[str], before: Mapping[str, Lead]
    ) -> None:
        policy.observe(rows.counts)
        if not self._replaces:
            pairs = zip(ids, rows.each, strict=True)
            self._outlook.observe(Counter((before.get(key, NO_LEAD), r.kind) for key, r in pairs))
            leads = {row: lead_of(row) for row in rows.counts}
            self._leads = self._leads | dict(
                zip(ids, map(leads.__getitem__, rows.each), strict=True)
            )

    def _note(self, choice: Choice) -> None:
        self._last = choice if choice.lengths else self._last

    def _in_own_text(self, is_auto: bool) -> bool:
        return not self.obstacle and (is_auto if self._lookup is None else self._lookup)
