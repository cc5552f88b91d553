"""`agentrl view` as a person uses it: the real command, and Chromium."""

import json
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
from agentrl.episode import Parent
from agentrl.experiments.sweep.arms import folder_name, record_arms

expect.set_options(timeout=60_000)

MARKUP = '</pre><img src="/x" onerror="document.title=1"><script>document.title=1</script>{{ 7*7 }}'
GROUP, EPISODE = "./group?step=1&group=0", "./episode?step=1&group=0&index=0"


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

    def view(*arguments, at="./", expected=None):
        """Chromium logs each refusal of the server's. `expected` matches those that are meant."""

        def logged(message):
            if not (expected and re.search(expected, message.text)):
                errors.append(message.text)

        line = [sys.executable, "-m", "agentrl", "view", *arguments, "--port", "0"]
        server = stack.enter_context(subprocess.Popen(line, stdout=subprocess.PIPE, text=True))
        stack.callback(stop, server)
        url = server.stdout.readline().split()[1]
        assert {c.laddr.ip for c in psutil.Process(server.pid).net_connections()} == {"127.0.0.1"}
        page = stack.enter_context(browser.new_page(base_url=url, has_touch=True))
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", logged)
        page.goto(at)
        return page

    with ExitStack() as stack:
        yield view
    assert errors == [] and len({urlsplit(url).netloc for url in requests}) == 1


def settled(page):
    expect(page.locator("main[aria-busy]")).to_have_count(0)


def choose(page, name, value):
    page.select_option(f"[name={name}]", value)
    settled(page)


def styles(elements, name):
    return elements.evaluate_all(f"all => all.map(each => getComputedStyle(each).{name})")


def backgrounds(elements):
    return styles(elements, "backgroundColor")


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def run_with_curve(path, values, metric="success"):
    lines = (json.dumps({"step": step, metric: value}) for step, value in enumerate(values, 1))
    (start_run(path) / "metrics.jsonl").write_text("\n".join(lines) + "\n")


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

    page.get_by_role("link", name="episode 1").first.click()
    last = group[1].turns[-1]
    sampled = [token for turn in group[1].turns for token in turn.sampled_ids]
    expect(page.locator(".tokens .trained")).to_have_count(len(sampled))
    titles = page.locator(".tokens .trained").evaluate_all("all => all.map(e => e.dataset.says)")
    assert [int(re.match(r"id (\d+)", title)[1]) for title in titles] == sampled
    assert f"log-prob {last.logprobs[-1]:.3f}" in titles[-1]
    text = AutoTokenizer.from_pretrained(tiny_model).decode(last.context_ids)
    as_html_has_it = re.sub("\r\n?", "\n", text).replace("\0", "")
    assert page.locator(".tokens").text_content().startswith(as_html_has_it)


def test_colours_tell_signs_masks_and_probabilities_apart(view, tmp_path):
    group = written_group([[0], [1], [0]])
    group[2].turns[0].rewards = {"correct": 2.5, "penalty": -0.5}
    for episode, advantage in zip(group, (-1.0, 0.0, 1.0), strict=True):
        episode.turns[0].advantage = advantage
    add_step(start_run(tmp_path), group)
    page = view(tmp_path, at=GROUP)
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
    turn.verdict, turn.info, turn.scores = MARKUP, {MARKUP: MARKUP}, {MARKUP: 1.0}
    turn.columns = {f"advantage/{MARKUP}": range(len(turn.sampled_ids))}
    add_step(start_run(tmp_path, **{"model.path": tiny_model}), group, **{MARKUP: 1})
    page = view(tmp_path)
    places = {
        "./?metrics=all": "figcaption",
        "./episodes": "#episodes td",
        "./group?step=1&group=0": ".reply",
        f"{GROUP}&turns=brief&filters={MARKUP}": "#group th",
        EPISODE: ".tokens",
        f"{EPISODE}&colour=mask": ".verdict",
    }
    for url, selector in places.items():
        page.goto(url)
        assert any(MARKUP in text for text in page.locator(selector).all_text_contents())
        assert page.locator("img, main script").count() == 0 and "AgentRL" in page.title()
    page.locator(".tokens span").last.hover()
    expect(page.locator("#readout")).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0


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


def test_each_token_shows_its_credit_and_each_turn_its_notes(view, tiny_model, tmp_path):
    group = written_group([[0, 0, 1], [0, 0, 0]])
    first, second, third = group[0].turns
    first.advantage, first.columns = 0.5, {"advantage/distill": [1.0, -2.0]}
    first.verdict, first.info, first.scores = "Too vague.", {"room": 3}, {"judge": 0.25}
    second.advantage, second.trained = 9.0, False
    third.advantage, third.columns = 2.0, {"advantage": [1.0, 3.0], "weight": [0.0, 1.0]}
    add_step(start_run(tmp_path / "run", **{"model.path": tiny_model}), group)
    (idea := tmp_path / "idea.py").write_text(
        "def ends(groups):\n"
        "    return [[[[-4, 2] for _ in ep.tokens] for ep in group] for group in groups]"
    )
    page = view(tmp_path / "run", "--estimators", f"{idea}:ends", at=GROUP)
    expect(page.locator(".advantage")).to_have_text(["+0.00", "+9.00", "+2.00"])
    expect(page.locator("#turn-0-1")).to_contain_text("not trained")
    expect(page.locator("#largest")).to_contain_text("+2.00 in episode 0, turn 3")
    assert len(set(backgrounds(page.locator("#turn-0-0 .strip i")))) == 2
    page.locator("#turn-0-0 .strip").click()

    expect(page.locator("#tokens-heading")).to_have_text("Tokens, by advantage as trained")
    expect(page.locator(".score")).to_have_text(["judge 0.25", "advantage/distill -0.5"])
    for summary, text in {"verdict": "Too vague.", "info": '{"room": 3}'}.items():
        page.get_by_text(summary, exact=True).click()
        expect(page.get_by_text(text)).to_be_visible()
    tokens = page.locator("#turns .reply span")
    expect(tokens).to_have_class(["up3", "down3", *["untrained"] * 3, "up5"])
    tokens.nth(1).hover()
    expect(page.locator("#readout")).to_contain_text("advantage -1.500, advantage/distill -2.000")
    page.mouse.move(0, 0)
    choose(page, "colour", "advantage/distill")
    expect(tokens).to_have_class(["up3", "down5", *["masked"] * 4])
    choose(page, "colour", "mask")
    expect(page.locator(".tokens .trained")).to_have_count(3)
    choose(page, "colour", "advantage")
    choose(page, "estimator", f"{idea}:ends")
    expect(tokens).to_have_class(["down5", "up3", *["untrained"] * 3, "up3"])


def test_a_branch_hangs_from_its_parent_and_a_shared_turn_is_shown_once(view, tmp_path):
    group = written_group([[0] * 6, [0] * 5 + [1], [0] * 6, [0] * 4 + [1]])
    group[2].parent, group[3].parent = Parent(0, 2), Parent(0, 4)
    for turn in (turn for episode in group for turn in episode.turns):
        turn.advantage = 0.5
    add_step(start_run(tmp_path), group)
    page = view(tmp_path, "--estimators", "tree", at=GROUP)
    expect(page.locator("#glance .labels a")).to_have_text([f"episode {n}" for n in (0, 3, 2, 1)])
    expect(page.locator(".parent")).to_have_text(["from 0 at turn 5", "from 0 at turn 3"])
    expect(page.locator(".advantage")).to_have_count(6 + 6 + 4 + 1)

    def box(selector):
        return page.locator(f"#glance {selector}").first.evaluate(
            "each => (({x, y, width, height}) => [x, y, x + width, y + height])(each.getBBox())"
        )

    left, top, right, bottom = box(".fork")
    shared, own = box("[href='#turn-0-3'] rect"), box("[href='#turn-3-4'] rect")
    assert shared[0] < left < shared[2] and shared[1] < top <= shared[3]
    assert right == pytest.approx(own[0], abs=0.1) and own[1] < bottom < own[3]
    page.get_by_role("link", name="episode 3").first.click()
    expect(page.locator(".parent")).to_contain_text("first 4 turns are those of episode 0")
    expect(page.locator(".tokens .trained")).to_have_count(2)


def test_a_group_of_48_turns_fits_a_screen_and_keeps_its_labels(view, tmp_path):
    group = written_group([[0] * 48] * 8)
    for episode in group:
        for number, turn in enumerate(episode.turns):
            turn.state, turn.advantage = f"{episode.index} {number}", 0.1
    group[5].turns[40].advantage = -3.0
    group[5].turns[40].state = group[2].turns[7].state
    add_step(start_run(tmp_path), group)
    page = view(tmp_path)
    for width in (400, 1280):
        page.set_viewport_size({"width": width, "height": 720})
        page.goto(EPISODE)
        expect(page.locator("#glance")).to_be_in_viewport(ratio=1)
        expect(page.locator("#glance [data-line]").first.locator("a")).to_have_count(48)
        assert fits(page)
        page.goto(GROUP)
        expect(page.locator("#glance")).to_be_in_viewport(ratio=1)
        expect(page.locator("#glance svg a")).to_have_count(8 * 48)
        assert fits(page) and page.locator("#group").bounding_box()["height"] < 1400
        page.locator("#glance [href='#turn-5-40']").click()
        expect(page.locator("td.largest")).to_have_id("turn-5-40")
        expect(page.locator("td.largest")).to_be_in_viewport()
        for label in ("#group thead >> text=episode 5", "#group th >> text='41'"):
            expect(page.locator(label)).to_be_in_viewport()
    expect(page.locator("td .peers")).to_have_text(["s1", "s1"])
    page.locator("#glance svg").focus()
    for key in ["Home", *["ArrowRight"] * 7, "ArrowDown", "ArrowDown"]:
        page.keyboard.press(key)
    expect(page.locator("#readout")).to_contain_text("episode 2, turn 8: advantage +0.10")
    expect(page.locator("#glance .peer")).to_have_count(2)
    expect(page.locator("#turn-5-40")).to_have_class(re.compile("peer"))
    page.keyboard.press("Enter")
    expect(page.locator(":target")).to_have_id("turn-2-7")


def test_the_controls_and_the_heading_name_what_is_shown(view, tmp_path):
    for name in "abc":
        add_step(start_run(tmp_path / name), written_group([[0], [4]]))
    page = view(tmp_path, expected="ERR_FAILED")
    for url, name, first, second, heading in [
        (GROUP, "estimator", "rloo", "gigpo", "under rloo"),
        ("./episodes", "run", "b", "c", "Episodes of b"),
        ("./episodes", "split", "train", "eval", "a, train"),
        ("./", "smoothing", "5", "15", "means of 5 steps"),
    ]:
        page.goto(url)
        choose(page, name, first)
        shown = page.locator("main").inner_text()
        for leaves in (False, True):
            choose(page, name, second)
            if leaves:
                page.goto(EPISODE)
                page.go_back()
                expect(page.locator(f"[name={name}]")).to_have_value(second)
            page.go_back()
            expect(page.locator("h1")).to_contain_text(heading)
            expect(page.locator(f"[name={name}]")).to_have_value(first)
            assert page.locator("main").inner_text() == shown
    page.goto(GROUP)
    page.route("**/group?*", lambda route: route.abort())
    choose(page, "estimator", "rloo")
    expect(page.locator("[name=estimator]")).to_have_value("grpo")


def test_down_moves_a_choice_twice_and_a_late_answer_is_dropped(view, tmp_path):
    add_step(start_run(tmp_path), written_group([[0], [4]]))
    page = view(tmp_path, "--estimators", "grpo,gigpo,rloo,per_step", at=GROUP)
    select, late = page.locator("[name=estimator]"), []
    select.focus()
    for name in ("gigpo", "rloo"):
        page.keyboard.press("ArrowDown")
        expect(page.locator("h1")).to_contain_text(name)
        expect(select).to_be_focused()
    page.route(re.compile("estimator=gigpo"), lambda route: late.append(route))
    page.keyboard.press("ArrowUp")
    while not late:
        page.wait_for_timeout(10)
    page.keyboard.press("ArrowUp")
    expect(page.locator("h1")).to_contain_text("under grpo")
    with page.expect_request_finished(lambda request: "gigpo" in request.url):
        late[0].continue_()
    page.wait_for_event("requestfinished")  # the next poll
    assert "under grpo" in page.locator("h1").inner_text() and select.input_value() == "grpo"


def test_an_edited_estimator_shows_its_new_numbers(view, tmp_path):
    add_step(start_run(tmp_path / "run"), written_group([[1]]))
    idea = tmp_path / "idea.py"
    code = "def mine(groups):\n    return [[ep.rewards * {} for ep in group] for group in groups]"
    idea.write_text(code.format(2))
    page = view(tmp_path / "run", "--estimators", f"{idea}:mine", at=GROUP, expected="404")
    expect(page.locator(".advantage")).to_have_text("+2.00")
    for factor, shown in {"3": "+3.00", "(": "SyntaxError", "x": "NameError", "4": "+4.00"}.items():
        idea.write_text(code.format(factor))
        page.reload()
        expect(page.locator(".advantage, .problem")).to_contain_text(shown)


def test_a_list_stays_still_while_it_is_read(view, tmp_path):
    run = start_run(tmp_path)
    add_step(run, written_group([[0]] * 64))
    page = view(run, at="./episodes")
    row, newer = page.get_by_role("link", name="episode 40"), page.locator("#newer")
    row.scroll_into_view_if_needed()
    place = row.bounding_box()
    add_step(run, written_group([[1]] * 16, step=2))
    expect(newer).to_be_visible()
    assert row.bounding_box() == place
    page.evaluate("scrollTo(0, 0)")
    expect(page.locator("#count")).to_have_text("80 of 80 episodes")

    link = page.get_by_role("link", name="episode 1").first
    link.focus()
    add_step(run, written_group([[2]] * 16, step=3))
    expect(newer).to_be_visible()
    expect(link).to_be_focused()
    assert "step=2" in link.get_attribute("href")
    newer.click()
    expect(page.locator("#count")).to_have_text("96 of 96 episodes")


def test_a_new_run_appears_and_takes_nothing_from_the_others(view, tmp_path):
    run_with_curve(tmp_path / "m", [0.1, 0.2])
    page = view(tmp_path)
    (colour,) = styles(page.locator("polyline"), "stroke")
    page.get_by_role("link", name="m", exact=True).focus()
    run_with_curve(tmp_path / "b", [0.3, 0.4])
    expect(page.locator("polyline")).to_have_count(2)
    new, old = styles(page.locator("polyline"), "stroke")
    assert new != old == colour
    expect(page.get_by_role("link", name="m", exact=True)).to_be_focused()
    page.goto("./episodes")
    start_run(tmp_path / "a")
    expect(page.locator("[name=run] option")).to_have_text(["a", "b", "m"])
    expect(page.locator("[name=run]")).to_have_value("b")
    expect(page.locator("h1")).to_contain_text("Episodes of b")


def test_values_are_read_by_mouse_keyboard_and_touch(view, tmp_path):
    add_step(start_run(tmp_path), written_group([[1, 0]]))
    values = (json.dumps({"step": n, "reward": n * n}) for n in range(1, 10))
    (tmp_path / "metrics.jsonl").write_text("\n".join(values) + "\n")
    page = view(tmp_path, at="./?smoothing=5")
    readout = page.locator("#readout")

    def middle(step):
        box = page.locator("circle").nth(step - 1).bounding_box()
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    # The mean of five squares around that of n is 2 more than it.
    page.mouse.move(*middle(5))
    expect(readout).to_have_text(f"step 5{tmp_path.name}: 27")
    page.touchscreen.tap(*middle(4))
    expect(readout).to_have_text(f"step 4{tmp_path.name}: 18")
    page.locator("figure svg").focus()
    for key in ("End", "ArrowLeft", "ArrowLeft"):
        page.keyboard.press(key)
    expect(readout).to_have_text(f"step 7{tmp_path.name}: 51")

    page.goto(EPISODE)
    page.locator(".tokens span").nth(4).tap()
    expect(readout).to_contain_text("id 51, turn 1, log-prob -3.000")
    page.locator(".tokens span").nth(3).hover()
    expect(readout).to_contain_text("id 50, turn 1, log-prob -0.100")
    page.locator("#pane").focus()
    page.keyboard.press("Tab")
    for key in ("Home", "ArrowDown", "ArrowDown", "ArrowRight"):
        page.keyboard.press(key)
    expect(readout).to_contain_text("id 51, turn 2, log-prob -3.000")


def test_each_arm_of_a_sweep_has_a_mean_and_a_band(view, tmp_path):
    arms = [{"advantage.estimator": name} for name in ("gigpo(gamma=0.9)", "grpo")]
    record_arms(tmp_path, arms)
    for arm in arms:
        for seed, last in enumerate([0.8, 0.9, 1.0]):
            run_with_curve(tmp_path / folder_name(arm) / f"seed-{seed}", [0.1, 0.5, last])
    page = view(tmp_path)
    for kind, count in {"mean": 2, "band": 2, "seed": 6}.items():
        expect(page.locator(f"figure .{kind}")).to_have_count(count)
    below, above = styles(page.locator(".mean"), "strokeDasharray")
    assert below == "none" != above  # so that equal lines both show
    page.locator("figure svg").press("End")
    readings = [f"{arm['advantage.estimator']}: 0.9 (0.6516 to 1, 3 seeds)" for arm in arms]
    expect(page.locator("#readout div")).to_have_text(readings)
    page.get_by_label("Hide grpo").click()
    expect(page.locator("figure .seed")).to_have_count(3)
    choose(page, "seeds", "apart")
    expect(page.locator("figure .run")).to_have_count(6)


def test_the_curves_and_a_list_fit_a_narrow_window(view, tmp_path):
    name = "advantage.estimator=gigpo,trainer.lr=0.001,rollout.group_size=8/seed-0"
    run = start_run(tmp_path / name)
    failed = written_episode([], index=1, ending=Ending.ENV_ERROR, error="x" * 300)
    add_step(run, [written_episode([1], source="a/long/path/" * 8), failed], groups=1)
    add_step(run, written_group([[1]], split="eval", success=True))
    page = view(tmp_path)
    for width in (400, 600, 768, 1024):
        page.set_viewport_size({"width": width, "height": 720})
        page.goto("./")
        assert fits(page) and page.locator("#runs a").bounding_box()["width"] > 150
        page.goto("./episodes")
        assert fits(page)


def test_filters_by_outcome_are_kept_and_a_problem_is_named(view, tmp_path):
    run = start_run(tmp_path / "run")
    group = written_group([[1], [0], [0], [0]])
    group[0].success, group[1].success, group[2].success = True, False, False
    group[2].ending, group[2].error = Ending.JUDGE_ERROR, "down"
    add_step(run, group)
    page = view(tmp_path, at="./episodes", expected="400|404")
    links = page.locator("#episodes td:nth-child(4)")
    for index, outcome in enumerate(["won", "lost", "failed"]):
        choose(page, "outcome", outcome)
        expect(links).to_have_text([f"episode {index}"])

    page.get_by_role("link", name="group 0").click()
    choose(page, "estimator", "rloo")
    page.get_by_role("link", name="episode 1").first.click()
    choose(page, "index", "0")
    page.get_by_role("link", name="Episodes").click()
    expect(page.locator("[name=outcome]")).to_have_value("failed")

    page.get_by_label("First step").fill("-1")
    page.keyboard.press("Enter")
    expect(page.get_by_label("First step")).to_have_accessible_description(re.compile("equal to 0"))
    expect(page.get_by_label("First step")).to_have_value("-1")
    expect(links).to_have_text(["episode 2"])

    shutil.rmtree(run)
    expect(page.locator("#status")).to_have_text("this run is gone")
    page.reload()
    expect(page.locator("main")).to_contain_text("This run is gone")


def test_a_reply_that_was_cut_has_a_quiet_mark_that_can_be_read(view, tmp_path):
    group = written_group([[1]])
    group[0].turns[0].finish_reason = "length"
    add_step(start_run(tmp_path), group)
    page = view(tmp_path, at=GROUP)
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colours = styles(page.locator(".cut"), "color") + backgrounds(page.locator(".cut"))
        greys = [set(map(float, re.findall(r"[\d.]+", colour))) for colour in colours]
        (dark,), (light,) = sorted(greys, key=min)  # equal channels: neither has a hue
        dark, light = (((grey + 0.055) / 1.055) ** 2.4 + 0.05 for grey in (dark, light))
        assert light / dark >= 4.5


def test_a_page_grows_linearly_with_turns_that_rewrite_their_context(view, tmp_path):
    group = written_group([[0] * 24, [0] * 240])
    for turn in (turn for episode in group for turn in episode.turns[2:]):
        turn.kept -= 10  # as with keep_observations=2
        turn.added_ids = [40] * 13
    add_step(start_run(tmp_path), group)
    page, sizes = view(tmp_path), []
    for index in (0, 1):
        sizes.append(len(page.goto(f"./episode?step=1&group=0&index={index}").body()))
    assert sizes[1] < 11 * sizes[0]
    expect(page.locator("h3").last).to_have_text(
        "Row 239 of 239 after the first 1,185 tokens of the row above"
    )
