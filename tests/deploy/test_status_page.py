"""The page in Chromium, in states that a test sets. test_live_stack.py has the real gateway."""

from dataclasses import dataclass
from importlib.resources import files

import pytest
from playwright.sync_api import expect

from draftgate.gateway.api.views import ModelsView

pytestmark = pytest.mark.deploy

PAGE = (files("draftgate.gateway.api") / "status.html").read_text()
ORIGIN = "http://localhost:8000"
MARKUP = "<img src=x onerror=alert(1)>&amp;"
IDLE = dict.fromkeys(["acceptance_rate", "mean_accepted_length", "proposal_length"]) | {
    "output_tokens_per_second": 0
}
BUSY = {
    "output_tokens_per_second": 6123.4,
    "acceptance_rate": 0.625,
    "mean_accepted_length": 3.5,
    "proposal_length": 4,
}


def model(**changes):
    rest = {"tokens_per_step": 3.4, "proposal_gain_ratio": 2.25}
    return {
        "name": "qwen",
        "model": "Qwen/Qwen3-8B",
        "aliases": [],
        "state": "ready",
        "drafter": "spark",
        "method": "dspark",
        "selected_drafter": "spark",
        "fallback": False,
        "drafters": [{"name": "spark", "method": "dspark", "model": "deepseek-ai/dspark"}],
        "num_speculative_tokens": "auto",
        "current_length": 4,
        "candidate_lengths": [0, 2, 4],
        "requests_in_flight": 12,
        "restarts": {"crash": 0, "stall": 0, "swap": 0},
        "vllm_version": "0.35.0",
        "warnings": [],
        "last_error": None,
        "last_swap": None,
        "figures": BUSY | rest | {"position_acceptance_rate": [0.9, 0.7, 0.5, 0.4]},
        "history": [{"time": 5 * n, **m} for n, m in enumerate([BUSY, BUSY, IDLE, BUSY, BUSY])],
    } | changes


def swap(outcome, error=None):
    names = {"previous": "spark", "requested": "eagle"}
    return names | {"outcome": outcome, "error": error, "started": 0, "finished": None}


def troubled():
    long = "no-spaces/" * 20
    figures = model()["figures"] | {"position_acceptance_rate": [0.5] * 16}
    return [
        model(name=long, model=long, warnings=[long], figures=figures),
        with_gain(None, state="failed", last_error="out of memory"),
        with_gain(0.8, state="swapping", last_swap=swap("running")),
    ]


@dataclass
class Gateway:
    """Answers all of the tab's requests, so none reaches the network."""

    models: list
    key: str | None = None
    prefix: str = ""
    up: bool = True

    def open(self, page):
        page.route("**", self.answer)
        page.goto(ORIGIN + self.prefix)
        return self

    def answer(self, route):
        path = route.request.url.removeprefix(ORIGIN + self.prefix)
        if path in ("", "/"):
            return route.fulfill(body=PAGE, content_type="text/html")
        if path != "/admin/models" or not self.up:
            return route.abort()
        if self.key and route.request.headers.get("authorization") != f"Bearer {self.key}":
            return route.fulfill(status=401)
        return route.fulfill(json=ModelsView(models=self.models).model_dump())


def test_a_model_shows_its_state_drafter_and_figures(page):
    Gateway([model()]).open(page)
    expect(page.locator(".state")).to_have_text("ready")
    expect(page.locator(".value")).to_have_text(["6,123", "63%", "3.50", "4.0"])
    expect(page.locator(".rate")).to_have_text(["90%", "70%", "50%", "40%"])
    for fact in ("spark (dspark)", "auto, now 4 (of 0, 2, 4)"):
        expect(page.locator(".facts")).to_contain_text(fact)
    bar, track = (page.locator(part).nth(2).bounding_box() for part in (".bar", ".track"))
    assert bar["height"] == pytest.approx(track["height"] / 2, abs=1)


def test_the_gain_ratio_is_the_first_and_largest_figure(page):
    Gateway([model(warnings=["Slow."])]).open(page)
    expect(page.locator(".ratio")).to_have_text("2.25×")
    gain = page.locator(".ratio").bounding_box()
    others = [node.bounding_box() for node in page.locator(".value, .rate, article .note").all()]
    assert len(others) == 9
    assert all(gain["y"] + gain["height"] <= other["y"] for other in others)
    assert all(gain["height"] > other["height"] for other in others)


def with_gain(ratio, **changes):
    return model(figures=model()["figures"] | {"proposal_gain_ratio": ratio}, **changes)


def test_the_gain_ratio_is_put_in_words(page):
    Gateway([with_gain(ratio) for ratio in (1.3, 1.049, 1.04, 0.96, 0.8)]).open(page)
    expect(page.locator(".ratio")).to_have_text(["1.30×", "1.05×", "1.04×", "0.96×", "0.80×"])
    words = ["Faster than"] * 2 + ["About as fast as"] * 2 + ["Slower than"]
    expect(page.locator(".verdict")).to_have_text([f"{w} with drafting off" for w in words])


def test_an_absent_gain_ratio_is_explained(page):
    idle = dict.fromkeys(model()["figures"]) | IDLE | {"position_acceptance_rate": []}
    cases = {
        "Still measuring": with_gain(None),
        "Idle": model(figures=idle, requests_in_flight=0),
        "Fixed length": with_gain(None, num_speculative_tokens=4),
        "Drafting is never off": with_gain(None, candidate_lengths=[2, 4]),
        "No drafter": with_gain(None, drafter="none", num_speculative_tokens=0),
        "Asleep": model(sleeping=True),
        "Generates no text": with_gain(None, drafter="none", tasks=["embed"]),
        # Until an engine reports, the length reads as a fixed 0.
        "Not ready": model(figures=idle, state="starting", num_speculative_tokens=0),
    }
    Gateway(list(cases.values())).open(page)
    expect(page.locator(".verdict")).to_have_text(list(cases))
    expect(page.locator(".ratio:visible")).to_have_count(0)


def test_no_data_is_a_dash_and_a_gap_never_a_zero(page):
    idle = dict.fromkeys(model()["figures"]) | IDLE | {"position_acceptance_rate": [None]}
    Gateway([model(figures=idle)]).open(page)
    expect(page.locator(".value")).to_have_text(["0.0", "–", "–", "–"])
    expect(page.get_by_text("No recent drafts")).to_be_visible()
    speed, acceptance, *_ = (curve.get_attribute("d") for curve in page.locator(".curve").all())
    assert (speed.count("M"), acceptance.count("M")) == (1, 2)


def test_a_fallback_a_failed_swap_and_warnings_are_spelled_out(page):
    fallen = model(drafter="none", method="none", fallback=True, history=[], warnings=["Slow."])
    Gateway([fallen | {"last_swap": swap("failed", "too wide")}]).open(page)
    notes = ["because spark failed", "The swap to eagle failed: too wide", "Slow."]
    expect(page.locator("article .note")).to_contain_text(notes)


@pytest.mark.parametrize(
    ("state", "now"), [("ready", "is serving now"), ("failed", "then select a drafter")]
)
def test_the_last_error_says_when_and_what_happened_and_what_follows(page, state, now):
    error = {"last_error": "signal 9", "last_error_summary": "The engine crashed."}
    Gateway([model(state=state, last_error_time=1_751_000_000, **error)]).open(page)
    for words in ("2025", "The engine crashed.", now, "Cause: signal 9"):
        expect(page.locator("article .note")).to_contain_text(words)


def test_the_page_says_that_capture_is_on_and_why_it_drops_samples(page):
    capture = {"dir": MARKUP, "share": 0.07, "captured": 12, "dropped": 3, "error": "has no room"}
    Gateway([model(capture=capture | {"unstored": 0})]).open(page)
    on, failing = (page.locator("article .note").nth(n) for n in (0, 1))
    for words in ("Capture is on: 7% of the requests", MARKUP, "12 kept, 3 dropped"):
        expect(on).to_contain_text(words)
    expect(failing).to_have_text("Capture has no room.")


def test_the_page_says_how_many_requests_asked_not_to_be_stored(page):
    capture = {"dir": "d", "share": 1, "captured": 0, "dropped": 0, "unstored": 41, "error": None}
    Gateway([model(capture=capture)]).open(page)
    for words in ('left out 41 that said "store": false', "capture.keep_unstored"):
        expect(page.locator("article .note").nth(1)).to_contain_text(words)


def test_names_and_errors_stay_text(page):
    texts = dict.fromkeys(["name", "drafter", "last_error", "vllm_version"], MARKUP)
    Gateway([model(**texts, aliases=[MARKUP], warnings=[MARKUP])]).open(page)
    expect(page.locator("h2")).to_have_text(MARKUP)
    assert page.locator("main").inner_text().count(MARKUP) == 6
    assert page.locator("img").count() == 0


def test_the_page_asks_for_the_key_refuses_a_wrong_one_and_keeps_the_right_one(page):
    Gateway([model()], key="secret").open(page)
    field = page.get_by_label("API key or admin key")
    field.fill("wrong ключ")
    field.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("That key was refused.")
    field.fill(" secret ")
    field.press("Enter")
    expect(page.locator("h2")).to_have_text("qwen")
    page.reload()
    expect(page.locator("h2")).to_have_text("qwen")
    expect(field).to_be_hidden()


def test_a_lost_gateway_is_reported_and_found_again(page):
    gateway = Gateway([model()]).open(page)
    expect(page.locator(".state")).to_have_text("ready")
    gateway.up = False
    expect(page.get_by_role("alert")).to_contain_text("does not answer", timeout=20_000)
    gateway.up, gateway.models = True, [model(state="starting")]
    expect(page.locator(".state")).to_have_text("starting", timeout=20_000)
    expect(page.get_by_role("alert")).to_be_hidden()


@pytest.mark.parametrize("prefix", ["/llm", "/llm/"])
def test_the_page_works_under_a_proxys_prefix(page, prefix):
    page.route("**", Gateway([model()], prefix="/llm").answer)
    page.goto(ORIGIN + prefix)
    expect(page.locator("h2")).to_have_text("qwen")
    assert page.get_by_role("link").evaluate("link => link.href") == f"{ORIGIN}/llm/metrics"


def test_a_small_phone_never_scrolls_sideways(page):
    page.set_viewport_size({"width": 320, "height": 640})
    Gateway(troubled()).open(page)
    expect(page.locator("article")).to_have_count(3)
    assert page.evaluate("document.documentElement.scrollWidth") == 320


# Each text's colour, and its ancestors' backgrounds painted over one another.
COLOURS = """() => {
  const canvas = document.createElement("canvas").getContext("2d");
  const paint = (colour) => {
    canvas.fillStyle = colour;
    canvas.fillRect(0, 0, 1, 1);
    return [...canvas.getImageData(0, 0, 1, 1).data].slice(0, 3);
  };
  const behind = (node) => {
    if (node.parentElement) behind(node.parentElement);
    return paint(getComputedStyle(node).backgroundColor);
  };
  return [...document.querySelectorAll("body *")]
    .filter((node) => node.checkVisibility() && !node.children.length && node.textContent)
    .map((node) => [node.textContent, behind(node), paint(getComputedStyle(node).color)]);
}"""


def luminance(colour):
    linear = [c / 3294.6 if c <= 10 else ((c / 255 + 0.055) / 1.055) ** 2.4 for c in colour]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_the_contrast_that_wcag_aa_asks(page, scheme):
    page.emulate_media(color_scheme=scheme)
    Gateway(troubled()).open(page)
    expect(page.locator("article")).to_have_count(3)
    texts = page.evaluate(COLOURS)
    assert len(texts) > 100
    for text, background, colour in texts:
        assert (luminance(background) < luminance(colour)) == (scheme == "dark")
        darker, lighter = sorted([luminance(background), luminance(colour)])
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, text


def test_the_page_shows_the_revision_its_age_and_each_trial(page):
    scores = {"old_accepted": 1.5, "new_accepted": 0.25}
    trial = {"revision": "r3", "old_accepted": None, "waiting": "there is too little traffic"}
    history = [
        {"time": 9, "revision": name, "result": "worse", **scores} for name in ("r2", MARKUP)
    ]
    updates = {
        "revision": "r1",
        "age_seconds": 7300,
        "pinned": True,
        "trial": trial,
        "history": history,
    }
    trial |= {"length": 3, "pairs": 0, "new_accepted": None}
    updates |= {"dir": "d", "revisions": [], "failures": {}, "load_seconds": None}
    Gateway([model(updates=updates)]).open(page)
    for words in (
        "r1, 2 h old, pinned",
        "r3. It waits: there is too little traffic",
        "r2 dropped as worse, with 0.25 accepted tokens a step against 1.50",
        f"{MARKUP} dropped",
    ):
        expect(page.locator("article .facts")).to_contain_text(words)
