"""What the viewer serves. tests/integration looks at it in a browser."""

import asyncio
import html
import re
import socket

import pytest
from aiohttp.test_utils import TestClient, TestServer
from saved_runs import add_step, start_run, written_episode, written_group
from support import command
from tokenizers import Tokenizer

from agentrl import Ending, InputError
from agentrl.episode import Parent
from agentrl.store.lineage import Lineage
from agentrl.viewer import episode_index
from agentrl.viewer.charts import Series, chart
from agentrl.viewer.episode_index import EpisodeIndex, Filter
from agentrl.viewer.group_shape import GroupShape
from agentrl.viewer.server import make_app
from agentrl.viewer.site import Site
from agentrl.viewer.tokens import token_rows


@pytest.fixture
def run(tmp_path):
    run = start_run(tmp_path / "run")
    failed = written_episode([], index=2, ending=Ending.ENV_ERROR, error="down")
    add_step(run, [*written_group([[3, 0], [0, 1]]), failed])
    add_step(run, written_group([[1], [2]], step=2, group=1, ending=Ending.MAX_TURNS))
    add_step(run, written_group([[5]], step=2, split="eval"))
    return run


def get(paths, url, status=200, token="/t0ken", **options):
    async def fetch():
        async with TestClient(TestServer(make_app(Site(paths, None), "t0ken"))) as client:
            response = await client.get(token + url, **options)
            assert response.status == status
            return html.unescape(await response.text())

    return asyncio.run(fetch())


@pytest.mark.parametrize(
    ("wanted", "rewards"),
    [
        ({}, [1, 2, 5, 3, 1, 0]),
        ({"split": "train", "first_step": 2}, [1, 2]),
        ({"last_step": 1, "order": "worst"}, [0, 1, 3]),
        ({"ending": "max_turns", "order": "best"}, [2, 1]),
        ({"min_reward": 2, "max_reward": 3, "order": "oldest"}, [3, 2]),
        ({"outcome": "failed"}, [0]),
        ({"page": 2}, []),
    ],
)
def test_filters(wanted, rewards, run):
    found = EpisodeIndex(run / "episodes").find(Filter(**wanted))
    assert [row["reward"] for row in found.rows] == rewards


def test_a_games_roles_stand_apart_and_have_their_own_baselines(tmp_path):
    episodes = written_group([[1], [11], [3], [19]])
    for episode, role in zip(episodes, ["hider", "seeker"] * 2, strict=True):
        episode.role = role
    add_step(run := start_run(tmp_path / "run"), episodes)
    page = get([run], "/group?run=run&split=train&step=1&group=0&estimator=rloo")
    assert re.findall(r'title="(\w+er \d)"', page) == ["hider 0", "hider 2", "seeker 1", "seeker 3"]
    assert "-8.00 in episode 1" in page


def test_a_file_is_read_once_until_a_resumed_run_replaces_it(run, monkeypatch):
    index, read, read_table = EpisodeIndex(run / "episodes"), [], episode_index.read_table
    index.find(Filter())

    def counted(path, columns):
        read.append(path.name)
        return read_table(path, columns)

    monkeypatch.setattr(episode_index, "read_table", counted)
    (run / "episodes/000002-eval.parquet").unlink()
    add_step(run, written_group([[7, 1, 1]], step=2))
    for _ in range(2):
        found = index.find(Filter(first_step=2))
        assert [(row["reward"], row["turns"]) for row in found.rows] == [(9, 3)]
    assert read == ["000002-train.parquet"]


def test_what_is_damaged_or_half_written_hides_nothing_else(run, tmp_path):
    (run / "episodes/000002-train.parquet").write_bytes(b"PAR1")
    page = get([run], "/episodes")
    assert "000002-train.parquet is not a whole" in page and "4 of 4 episodes" in page
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "rew')
    (start_run(tmp_path / "other") / "metrics.jsonl").write_text("oops\n")
    page = get([tmp_path], "/")
    assert '"step 2", ["1.5"]' in page and "other/metrics.jsonl, line 1" in page


def test_runs_of_one_name_stay_apart(tmp_path):
    runs = [start_run(tmp_path / folder / "rl") for folder in ("a", "b")]
    add_step(runs[1], written_group([[1]]))
    assert "0 of 0 episodes" in get(runs, "/episodes?run=a/rl")
    assert "1 of 1 episodes" in get(runs, "/episodes?run=b/rl")


@pytest.mark.parametrize(
    ("url", "status", "message"),
    [
        ("/episodes?first_step=x", 400, "Not applied. Input should be a valid integer"),
        ("/episodes?min_reward=nan", 400, "refused-min_reward"),
        ("/episodes?order=any", 400, "order: Not applied"),
        ("/group?step=x&group=0", 400, "step: Input should be a valid integer"),
        ("/group?step=1&group=0&estimator=as+trained", 200, "has no such advantages"),
        ("/episodes?run=../rum", 404, "There is no run"),
        ("/group?step=9&group=0", 404, "no train group 0 in step 9"),
        ("/group?step=1&group=0&estimator=os:getcwd", 404, "no advantages under 'os:getcwd'"),
        ("/episode?step=1&group=0&index=7", 404, "no episode 7"),
        ("/episode?step=1&group=0&index=2", 200, "not trained on: it failed"),
        ("/episode?split=eval&step=2&group=0&index=0", 200, "it is an evaluation"),
        ("/episode?step=1&group=0&index=0", 200, "These are ids"),
    ],
)
def test_a_page_says_what_is_wrong(url, status, message, run):
    assert message in get([run], url, status)


@pytest.mark.parametrize("command", ["train", "sft"])
def test_an_episode_that_rl_dropped_is_not_shown_as_trained(command, tmp_path):
    kept, dropped = written_group([[1], [0]])
    kept.turns[0].advantage = 1.0 if command == "train" else None
    add_step(start_run(tmp_path), [kept, dropped])
    Lineage(command=command).write(tmp_path / "run.json")
    pages = [get([tmp_path], f"/episode?step=1&group=0&index={index}") for index in (0, 1)]
    for said in ("not trained on: it was dropped", "not trained here"):
        assert [said in page for page in pages] == [False, command == "train"]


def test_only_local_names_are_answered(run):
    assert "localhost" in get([run], "/", 403, headers={"Host": "example.invalid"})
    assert "Curves" in get([run], "/", headers={"Host": "localhost:9000"})


def test_the_command_refuses_bad_arguments(run, tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        command("view", run, tmp_path / "nothing")
    with pytest.raises(InputError, match="is no run folder"):
        command("view", run / "episodes")
    with pytest.raises(InputError, match="Did you mean 'gigpo'"):
        command("view", run, "--estimators", "gigp")
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="in use"):
        command("view", run, "--port", taken.getsockname()[1])


def test_tokens_spell_the_text_and_a_rewritten_context_is_masked(tiny_model):
    tokenizer = Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    episode = written_episode([0, 0])
    first, second = episode.turns
    first.added_ids, first.sampled_ids = (tokenizer.encode(t).ids for t in ("é?", "猫<|end|>"))
    first.logprobs = []
    second.kept, second.added_ids, second.sampled_ids = 0, first.sampled_ids, [99999, 50]
    rows = token_rows(episode, tokenizer)
    texts = [
        ["".join(t.text for t in row.tokens if t.turn == n) for n in (None, 0, 1)] for row in rows
    ]
    assert texts == [["é?", "猫<|end|>", ""], ["猫<|end|>", "", tokenizer.decode([50])]]
    assert [token.logprob for token in rows[1].tokens[-3:]] == [None, -0.1, -3.0]


@pytest.mark.parametrize("values", [[0], [2.5, 2.5], [1e-7, 3e-7, 2e-7], [-4e6, 10, 3e6]])
def test_a_point_reads_off_the_axes_as_its_value(values):
    drawn = chart("x", [Series("run", 0, [dict(enumerate(values, start=1))])], smoothing=1)

    def read_off(place, ticks):
        (a, low), (b, high) = ticks[0], ticks[-1]
        return float(low) + (place - a) / (b - a) * (float(high) - float(low))

    points = drawn.lines[0].points
    steps = [read_off(x, drawn.x_ticks) for x, _ in points]
    assert steps == pytest.approx(range(1, len(values) + 1), abs=0.01)
    close = pytest.approx(values, abs=0.002 * max(map(abs, values)))
    assert [read_off(y, drawn.y_ticks) for _, y in points] == close


def test_a_long_curve_is_thinned_and_smoothing_averages(run):
    zigzag = Series("run", 0, [{step: step % 2 for step in range(20_000)}])
    assert len(chart("x", [zigzag], 1).lines[0].points) <= 400
    page = get([run], "/?smoothing=5")
    heights = re.findall(r",([\d.]+) ", re.search('points="(.*?)"', page)[1])
    assert len(heights) == 2 and len(set(heights)) == 1


def test_a_mean_is_of_the_seeds_that_have_reached_a_step():
    seeds = [{1: 0.2, 2: 0.9, 3: 0.5}, {1: 0.3, 2: 1.0}, {1: 0.4}]
    points = chart("success", [Series("arm", 0, seeds)], 1).readings["points"]
    assert [values for _, _, values in points] == [
        ["0.3 (0.05157 to 0.5484, 3 seeds)"],  # 4.303 * 0.1 / sqrt(3) to either side
        ["0.95 (0.3147 to 1, 2 seeds)"],
        ["0.5 (1 seed)"],
    ]


def test_seeds_are_one_arm_without_their_evaluations(tmp_path):
    for name in ("seed-0", "seed-1", "seed-1/evals/later"):
        start_run(tmp_path / "sweep" / name)
    arms = re.findall('id="arm-(.*?)"', get([tmp_path / "sweep"], "/"))
    assert arms == ["sweep", "seed-1/evals/later"]


def test_a_branch_shows_the_turns_that_no_parent_does():
    group = written_group([[0, 0, 0]] * 7)
    parents = {1: (0, 1), 2: (0, 2), 3: (1, 2), 4: (9, 2), 6: (5, 2)}
    for index, parent in parents.items():
        group[index].parent = Parent(*parent)
    group[5].ending = Ending.JUDGE_ERROR
    shape = GroupShape(group)
    shared = [(episode.index, shape.shared_turns(episode)) for episode in shape.episodes]
    assert shared == [(0, 0), (2, 2), (1, 1), (3, 2), (4, 0), (5, 0), (6, 0)]
    assert shape.states[0, 0].turns == 3  # copies are not compared with each other


def test_numbers_that_are_not_finite_and_groups_without_turns_are_shown(tmp_path):
    group = written_group([[1] * 9])
    group[0].turns[0].scores = {"odd": float("nan")}
    group[0].turns[1].columns = {"advantage/odd": [float("inf"), float("nan")]}
    group.append(written_episode([], group=1, ending=Ending.ENV_ERROR, error="down"))
    add_step(start_run(tmp_path), group)
    assert "odd nan" in get([tmp_path], "/episode?step=1&group=0&index=0&colour=advantage/odd")
    assert "Group 0" in get([tmp_path], "/group?step=1&group=0")
    assert "down" in get([tmp_path], "/group?step=1&group=1")


@pytest.mark.parametrize("token", ["", "/wrong", "/t0ke"])
def test_nothing_is_shown_without_the_token(token, run):
    for url in ("/", "/episodes", "/version"):
        assert "whole address" in get([run], url, 403, token)
