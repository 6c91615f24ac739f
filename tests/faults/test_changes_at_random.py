"""Reloads, swaps, adapters, sleep and crashes in any order, against a model of what should serve.

`make soak` runs it for long. A checkpoint is a folder with one word in it, which answers carry.
"""

import contextlib
import copy
import itertools
import os
import random
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

import httpx
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from tests.faults.support import model, serve
from tests.harness import wait_for

NAMES = ("a", "b", "c", "x", "y", "z")
LENGTHS = [0, 1, 3]
DRAFTERS = {
    name: {"method": "ngram", "num_speculative_tokens": 1, "candidate_lengths": LENGTHS}
    for name in ("first", "second")
}
EDITS = ("add", "remove", "rename", "alias", "option", "drafter", "target", "adapter", "weights")
names, picks = st.sampled_from(NAMES), st.integers(0, 5)
drafters = st.sampled_from([*DRAFTERS, "none"])
edits = st.lists(st.tuples(st.sampled_from(EDITS), picks, names), min_size=1, max_size=3)
faults = st.sampled_from([None, None, None, "new model", "option", "weights"])


@dataclass
class Expected:
    name: str
    folder: Path
    # What the file says.
    aliases: list = field(default_factory=list)
    configured: dict = field(default_factory=dict)
    written_drafter: str = "first"
    options: dict = field(default_factory=dict)
    # What serves.
    weights: str = ""
    drafter: str = "first"
    length: int = 1
    loaded: dict = field(default_factory=dict)
    asleep: bool = False
    stored: list = field(default_factory=list)

    @property
    def launch(self):
        return self.folder, self.configured, self.options

    @property
    def adapters(self):
        return self.configured | self.loaded

    @property
    def written_names(self):
        return [self.name, *self.aliases, *self.configured]

    def entry(self):
        modules = [f"{name}={folder}" for name, folder in self.configured.items()]
        engine = self.options | {"lora_modules": modules}
        written = {"aliases": self.aliases, "drafter": self.written_drafter, "drafters": DRAFTERS}
        return model(engine=engine, **written) | {"model": str(self.folder)}

    def start(self, drafter):
        self.weights, self.drafter, self.length = weights_in(self.folder), drafter, 1


def weights_in(folder):
    return (folder / "weights.txt").read_text()


def answers(models):
    """By name, the weights and the adapter that must answer."""
    found = {}
    for each in models:
        found |= dict.fromkeys([each.name, *each.aliases], (each.weights, None))
        found |= {name: (each.weights, weights_in(path)) for name, path in each.adapters.items()}
    return found


class Changes(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack, self.numbers = contextlib.ExitStack(), itertools.count()
        self.folder = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        self.models = [Expected(name, self.checkpoint()) for name in "ab"]
        for each in self.models:
            each.start("first")
        entries = {each.name: each.entry() for each in self.models}
        self.gateway = self.stack.enter_context(serve(models=entries, env={"STEADY_AFTER": "0"}))
        self.states, self.seen, self.running = [answers(self.models)], [], True
        self.present, self.asked = 0, {0: 0, 1: 0}
        self.clients = [threading.Thread(target=self.traffic, args=(n,)) for n in range(2)]
        for client in self.clients:
            client.start()

    def teardown(self):
        self.running = False
        for client in self.clients:
            client.join()
        self.stack.close()

    def checkpoint(self):
        (folder := self.folder / str(next(self.numbers))).mkdir()
        (folder / "weights.txt").write_text(f"w{folder.name}")
        return folder

    def pick(self, number, models=None):
        return (models := models or self.models)[number % len(models)]

    def ask(self, name, **options):
        body = {"model": name, "act": "who", "user": next(self.numbers)}
        return self.gateway.http.post("/v1/completions", json=body, **options)

    def traffic(self, seed):
        dice = random.Random(seed)
        while self.running:
            name, first = dice.choice(NAMES), self.present
            with contextlib.suppress(httpx.TimeoutException):  # Its model may be asleep.
                response = self.ask(name, timeout=0.7)
                self.seen.append((name, first, len(self.states), response))
            self.asked[seed] += 1
            time.sleep(0.02)

    @contextlib.contextmanager
    def changing(self, wanted, works=True):
        """Meanwhile an answer may come from either state."""
        self.states += [answers(wanted), answers(wanted if works else self.models)]
        yield
        self.models, self.present = wanted if works else self.models, len(self.states) - 1

    @rule(edits=edits, fault=faults, swap=st.none() | st.tuples(picks, drafters))
    def reload(self, edits, fault, swap):
        # A swap loads the files as they are, so beside a write either outcome would be right.
        writes = "weights" in (fault, *(kind for kind, *_ in edits))
        if swap and not writes and all(weights_in(e.folder) == e.weights for e in self.models):
            self.select(*swap, wait=False)
        wanted = copy.deepcopy(self.models)
        for edit in edits:
            self.edit(wanted, *edit)
        if fault == "new model":
            wanted.append(Expected("bad", self.checkpoint(), options={"fail_if": "/"}))
        elif fault == "option":
            wanted[-1].options = {"fail_if": "/"}
        elif fault == "weights":
            (wanted[0].folder / "weights.txt").write_text("broken")
        self.carry_over(wanted)
        clash = any(
            name in other.written_names and not (other is each and name in each.configured)
            for each in wanted
            for name in each.loaded
            for other in wanted
        )
        for each in wanted:
            each.loaded = {n: path for n, path in each.loaded.items() if n not in each.configured}
        breaks = fault is not None or any(each.weights == "broken" for each in wanted)
        with self.changing(wanted, works=not (clash or breaks)):
            response = self.gateway.reload({"models": {e.name: e.entry() for e in wanted}})
            assert response.status_code == (422 if clash else 502 if breaks else 200), response.text
            assert clash or not breaks or "before the reload serves." in response.text
            wait_for(self.all_ready)

    def edit(self, models, kind, number, name):
        one = self.pick(number, models)
        owner = next((each for each in models if name in each.written_names), None)
        if kind == "alias" and owner and name in owner.aliases:
            owner.aliases.remove(name)
            one.aliases += [name] * (one is not owner)
        elif kind == "adapter" and owner and name in owner.configured:
            del owner.configured[name]
        elif kind == "rename" and owner and name == owner.name:
            one.name, owner.name = owner.name, one.name
        elif kind in ("alias", "adapter", "rename", "add") and owner:
            pass
        elif kind == "alias":
            one.aliases.append(name)
        elif kind == "adapter":
            one.configured[name] = self.checkpoint()
        elif kind == "rename":
            one.name, one.aliases = name, one.aliases + [one.name] * (number % 2)
        elif kind == "add":
            models += [Expected(name, self.checkpoint())] * (len(models) < 3)
        elif kind == "remove" and len(models) > 1:
            models[:] = [each for each in models if each is not one]
        elif kind == "option":
            one.options = {"seed": next(self.numbers)}
        elif kind == "drafter":
            one.written_drafter = [*DRAFTERS, "none"][number % 3]
        elif kind == "target":
            one.folder = self.checkpoint()
        elif kind == "weights":
            (one.folder / "weights.txt").write_text(f"w{next(self.numbers)}")

    def carry_over(self, wanted):
        """A model is known by its checkpoint, or else by its name."""
        same = {old.folder: old for old in self.models if old.folder in [e.folder for e in wanted]}
        left = {old.name: old for old in self.models if old.folder not in same}
        for new in wanted:
            old = same.get(new.folder) or left.get(new.name) or Expected("", Path())
            new.loaded, new.asleep, new.stored = dict(old.loaded), old.asleep, list(old.stored)
            new.weights, new.drafter, new.length = weights_in(new.folder), old.drafter, old.length
            redrafts = new.written_drafter not in (old.written_drafter, old.drafter)
            if new.launch != old.launch or redrafts:
                new.start(new.written_drafter)

    @rule(number=picks, drafter=drafters)
    def select(self, number, drafter, wait=True):
        one = self.pick(number, wanted := copy.deepcopy(self.models))
        if swaps := drafter != one.drafter:
            one.start(drafter)
        with self.changing(wanted, works=one.weights != "broken"):
            response = self.gateway.change(one.name, wait=wait, drafter=drafter)
            wanted_status = 502 if one.weights == "broken" else 202 if swaps and not wait else 200
            assert response.status_code == wanted_status, response.text

    @rule(number=picks, length=st.sampled_from(LENGTHS))
    def set_length(self, number, length):
        if (one := self.pick(number)).drafter != "none":
            assert self.gateway.change(one.name, num_speculative_tokens=length).status_code == 200
            one.length = length

    @rule(number=picks, name=names)
    def load_or_unload(self, number, name):
        one = self.pick(number, wanted := copy.deepcopy(self.models))
        body, route, status = {"lora_name": name}, "/v1/load_lora_adapter", 200
        if name in one.configured:
            return
        if one.loaded.pop(name, None):
            route = "/v1/unload_lora_adapter"
        else:
            status = 409 if name in answers(wanted) else 200
            one.loaded[name] = self.checkpoint()
            body["lora_path"] = str(one.loaded[name])
        with self.changing(wanted, works=status == 200):
            assert self.gateway.admin(route, json=body, model=one.name).status_code == status

    @rule(number=picks)
    def sleep_or_wake(self, number):
        one = self.pick(number)
        assert self.gateway.admin("/wake_up" if one.asleep else "/sleep", model=one.name).is_success
        one.asleep = not one.asleep

    @rule(number=picks)
    def store_a_response(self, number):
        if not (one := self.pick(number)).asleep:
            one.stored.append(f"resp_{next(self.numbers)}")
            body = {"model": one.name, "request_id": one.stored[-1]}
            assert self.gateway.http.post("/v1/responses", json=body).is_success

    @rule(number=picks)
    def crash(self, number):
        def crashes():
            return sum(view["restarts"]["crash"] for view in self.views())

        before, engines = crashes(), sorted(self.gateway.engines(), key=lambda each: each.pid)
        self.pick(number, engines).kill()
        wait_for(lambda: crashes() > before and self.all_ready())
        # A request that is alone in two failures is rightly taken for their cause.
        asked = dict(self.asked)
        wait_for(lambda: all(self.asked[client] > count for client, count in asked.items()))

    @rule()
    def mend_the_weights(self):
        for each in self.models:
            (each.folder / "weights.txt").write_text(each.weights)

    def views(self):
        return self.gateway.admin("/admin/models", "GET").json()["models"]

    def all_ready(self):
        return all(view["state"] == "ready" for view in self.views())

    @invariant()
    def admin_tells_the_truth(self):
        keys = ("name", "model", "aliases", "drafter", "selected_drafter", "sleeping", "state")
        views = self.views()
        assert len(self.gateway.engines()) == len(views)
        for view, one in zip(views, self.models, strict=True):
            told = [one.name, str(one.folder), one.aliases, one.drafter, one.drafter, one.asleep]
            assert [view[key] for key in keys] == [*told, "ready"]
            assert view["num_speculative_tokens"] == one.length * (one.drafter != "none")
            assert sorted(view["adapters"]) == sorted(one.adapters)
        listed = [card["id"] for card in self.gateway.http.get("/v1/models").json()["data"]]
        assert sorted(listed) == sorted(answers(self.models))

    @invariant()
    def each_name_answers_as_it_should(self):
        for one in self.models:
            for name, wanted in answers([one] * (not one.asleep)).items():
                who = self.ask(name).json()
                assert (who["target"], who["adapter"]) == wanted
                assert (who["model"], who["drafter"]) == (one.name, one.drafter)
            for stored in one.stored[-2:]:
                assert self.gateway.http.get(f"/v1/responses/{stored}").is_success

    @invariant()
    def no_answer_meanwhile_came_from_elsewhere(self):
        while self.seen:
            name, first, end, response = self.seen.pop()
            allowed = {state.get(name) for state in self.states[first:end]}
            if response.is_success:
                assert (response.json()["target"], response.json()["adapter"]) in allowed, name
            else:
                assert None in allowed, response.text
                assert response.json()["error"]["code"] in ("model_not_found", "model_loading")


TestChanges = Changes.TestCase
TestChanges.settings = settings(
    max_examples=int(os.environ.get("TEST_EXAMPLES", 5)),
    stateful_step_count=20,
    phases=[Phase.generate],  # Timing plays a part, so a failure does not shrink.
)
