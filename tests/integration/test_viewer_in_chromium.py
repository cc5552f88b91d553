"""`agentrl view` as a person uses it: the real command, and Chromium."""

import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from urllib.parse import urlsplit

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright
from saved_runs import add_step, start_run, written_episode, written_group
from support import command
from transformers import AutoTokenizer

import agentrl
from agentrl import Ending, Message

expect.set_options(timeout=60_000)

MARKUP = '</pre><img src="/x" onerror="document.title=1"><script>document.title=1</script>{{ 7*7 }}'


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("chromium is not on the PATH")
    # No name resolves, so neither the page nor Chromium itself can leave this machine.
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=offline)


@pytest.fixture
def view(browser):
    """Opens the viewer on some runs. Any error, and any request to elsewhere, fails the test."""
    requests, errors = [], []

    def stop(server):
        server.send_signal(signal.SIGINT)
        assert server.wait() == 0

    def view(*arguments):
        line = [sys.executable, "-m", "agentrl", "view", *arguments, "--port", "0"]
        server = stack.enter_context(subprocess.Popen(line, stdout=subprocess.PIPE, text=True))
        stack.callback(stop, server)
        url = server.stdout.readline().split()[1]
        assert {c.laddr.ip for c in psutil.Process(server.pid).net_connections()} == {"127.0.0.1"}
        page = stack.enter_context(browser.new_page(base_url=url))
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.goto("./")
        return page

    with ExitStack() as stack:
        yield view
    assert errors == [] and len({urlsplit(url).netloc for url in requests}) == 1


def choose(page, name, value):
    with page.expect_navigation():
        page.select_option(f"[name={name}]", value)


def backgrounds(elements):
    return elements.evaluate_all("all => all.map(each => getComputedStyle(each).backgroundColor)")


def test_from_a_real_runs_curves_to_its_tokens(view, recipe, tiny_model, tmp_path):
    for estimator in ("grpo", "per_step"):
        agentrl.train(recipe, advantage={"estimator": estimator}, run={"dir": tmp_path / estimator})
    command("ground-truth", tmp_path / "per_step", "--samples", 2)
    group = [ep for ep in agentrl.read_episodes(tmp_path / "per_step") if ep.split == "train"][:4]
    page = view(tmp_path / "grpo", tmp_path / "per_step")

    lines = page.locator("[data-metric=reward] polyline")
    assert (
        len(set(lines.evaluate_all("all => all.map(line => getComputedStyle(line).stroke)"))) == 2
    )
    page.get_by_label("Hide grpo").click()
    expect(lines).to_have_count(1)
    choose(page, "metrics", "all")
    expect(page.locator("[data-metric=lr] polyline")).to_have_count(1)

    page.get_by_role("link", name="per_step").click()
    choose(page, "split", "train")
    page.get_by_label("Last step").fill("1")
    page.get_by_label("Last step").press("Enter")
    expect(page.locator("#count")).to_have_text("8 of 24 episodes")
    page.get_by_role("link", name=f"group {group[0].group}").first.click()

    def shown():
        cells = (page.locator(f"[data-episode='{ep.index}'] .advantage") for ep in group)
        return [float(text) for cell in cells for text in cell.all_inner_texts()]

    turns = [turn for episode in group for turn in episode.turns]
    expect(page.locator(".truth")).to_have_count(len(turns))
    assert shown() == pytest.approx([turn.advantage for turn in turns], abs=0.0051)
    choose(page, "estimator", "rloo")
    total = sum(episode.reward for episode in group)
    rloo = [ep.reward - (total - ep.reward) / 3 for ep in group for _ in ep.turns]
    assert shown() == pytest.approx(rloo, abs=0.0051)
    boxes = [cell.bounding_box() for cell in page.locator("[data-turn='0']").all()]
    assert len({box["y"] for box in boxes}) == 1 and len({box["x"] for box in boxes}) == 4

    page.get_by_role("link", name="episode 1").click()
    last = group[1].turns[-1]
    sampled = [token for turn in group[1].turns for token in turn.sampled_ids]
    expect(page.locator(".tokens .trained")).to_have_count(len(sampled))
    titles = page.locator(".tokens .trained").evaluate_all("all => all.map(each => each.title)")
    assert [int(re.match(r"id (\d+)", title)[1]) for title in titles] == sampled
    assert titles[-1].endswith(f"log-prob {last.logprobs[-1]:.3f}")
    text = AutoTokenizer.from_pretrained(tiny_model).decode(last.context_ids)
    as_html_has_it = re.sub("\r\n?", "\n", text).replace("\0", "")
    assert page.locator(".tokens").text_content().startswith(as_html_has_it)


def test_colours_tell_signs_masks_and_probabilities_apart(view, tmp_path):
    group = written_group([[0], [1], [0]])
    group[2].turns[0].rewards = {"correct": 2.5, "penalty": -0.5}
    add_step(start_run(tmp_path), group)
    page = view(tmp_path, "--estimators", "grpo(normalize=false)")
    page.goto("./group?step=1&group=0")
    expect(page.locator(".advantage")).to_have_text(["-1.00", "+0.00", "+1.00"])
    expect(page.locator(".part")).to_have_text(["correct +2.5", "penalty -0.5"])
    assert len(set(backgrounds(page.locator(".advantage")))) == 3
    page.goto("./episode?step=1&group=0&index=0")
    *_, context, likely, unlikely = backgrounds(page.locator(".tokens span"))
    assert context != likely == unlikely
    choose(page, "colour", "logprob")
    assert len(set(backgrounds(page.locator(".tokens span")))) == 3


def test_it_follows_a_live_run_and_keeps_the_filter(view, tmp_path):
    run = start_run(tmp_path / "first")
    page = view(tmp_path)
    expect(page.get_by_text("nothing to draw yet")).to_be_visible()
    for step in range(1, 6):
        add_step(run, written_group([[step]], step=step), groups_with_signal=0, episodes=8)
    start_run(tmp_path / "second")
    expect(page.locator("[data-metric=reward] circle")).to_have_count(5)
    expect(page.get_by_role("link", name="second")).to_be_visible()
    page.get_by_text("1 warning").click()
    add_step(run, written_group([[6]], step=6))
    expect(page.locator("[data-metric=reward] circle")).to_have_count(6)
    expect(page.get_by_text("groups have no signal")).to_be_visible()

    page.goto("./episodes?min_reward=5")
    page.get_by_label("First step").fill("12")
    add_step(run, written_group([[0], [9]], step=7))
    expect(page.locator("#count")).to_have_text("3 of 8 episodes")
    expect(page.get_by_label("First step")).to_have_value("12")


def test_model_and_tool_text_stays_text(view, tiny_model, tmp_path):
    fields = {"task": {"q": MARKUP + "\ud800"}, "source": MARKUP, "final_observation": MARKUP}
    said = {"reply": MARKUP, "observation": [Message("tool", MARKUP)], "states": [MARKUP]}
    group = written_group([[1]], **fields, **said)
    group.append(written_episode([], index=1, ending=Ending.ENV_ERROR, error=MARKUP))
    turn = group[0].turns[0]
    turn.rewards, turn.logprobs = {MARKUP: 1.0}, []
    turn.sampled_ids = AutoTokenizer.from_pretrained(tiny_model).encode(MARKUP)
    add_step(start_run(tmp_path, **{"model.path": tiny_model}), group, **{MARKUP: 1})
    page = view(tmp_path)
    places = {
        "./?metrics=all": "figcaption",
        "./episodes": "#episodes td",
        "./group?step=1&group=0": ".reply",
        "./episode?step=1&group=0&index=0": ".tokens",
    }
    for url, selector in places.items():
        page.goto(url)
        assert any(MARKUP in text for text in page.locator(selector).all_text_contents())
        assert page.locator("img, main script").count() == 0 and "AgentRL" in page.title()


def test_a_page_of_100_000_episodes_stays_small(view, tmp_path):
    run = start_run(tmp_path)
    episodes = [written_episode([n], group=n // 8, index=n % 8) for n in range(1000)]
    for step in range(1, 101):
        for episode in episodes:
            episode.step = step
        add_step(run, episodes)
    page = view(run)
    page.goto("./episodes")
    expect(page.locator("#count")).to_have_text("100,000 of 100,000 episodes")
    assert page.locator("*").count() < 2000
    choose(page, "order", "best")
    page.get_by_role("link", name="Next page").click()
    expect(page.locator("#episodes td:nth-child(6)")).to_have_text(["998.000"] * 100)
