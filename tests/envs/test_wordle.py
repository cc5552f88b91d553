import itertools
from collections import Counter

import gymnasium
import numpy as np
import pytest
from agentrl_envs.wordle import Wordle
from hypothesis import given
from hypothesis import strategies as st

from agentrl import InputError

SIX = ["apple", "house", "music", "water", "light", "green"]
WORDS = st.text("abc", min_size=5, max_size=5)


def tag(word):
    return f"<guess>[{word}]</guess>"


def game(replies, secret="crane", **options):
    env = Wordle(**options)
    env.reset(seed=0, options={"task": {"answer": secret}})
    steps = []
    for reply in replies:
        steps.append(env.step(reply))
        if steps[-1][2]:
            break
    return steps


def total(steps):
    return sum(step[1] for step in steps)


def secret_of(seed, split, **options):
    env = Wordle(guesses=1, **options)
    env.reset(seed=seed, options={"split": split})
    return env.step("")[0][-6:-1]


def test_feedback_uses_each_letter_of_the_secret_once():
    assert game([tag("EERIE")], "CRANE")[0][0] == "E E R I E\nX X Y X G\nYou have 5 guesses left."


@given(WORDS, WORDS)
def test_marks_obey_the_counting_rules(guess, secret):
    marks = game([tag(guess)], secret)[0][0].split("\n")[1].split()
    assert [m == "G" for m in marks] == [a == b for a, b in zip(guess, secret, strict=True)]
    hits = Counter(letter for letter, m in zip(guess, marks, strict=True) if m != "X")
    assert hits == Counter(guess) & Counter(secret)


def test_a_win_on_the_last_guess_is_a_win():
    steps = game([tag(word) for word in [*SIX[:5], "crane"]], reward="stepwise")
    assert len(steps) == 6 and steps[-1][2:4] == (True, False) and steps[-1][4]["success"]
    assert total(steps) == pytest.approx(1 + 1 / 6 + 0.2)


def test_the_worked_rewards():
    assert [step[1] for step in game([tag("slate"), tag("crane")])] == [0, pytest.approx(1.7)]
    loss = game([tag("craes"), tag("music")], guesses=2)
    assert total(loss) == pytest.approx(0.9)
    parts = {"correct": 0, "partial": 0.7, "length": 0, "format": 0.2, "penalty": 0}
    assert loss[-1][4]["rewards"] == pytest.approx(parts)


@given(st.lists(st.one_of(WORDS.map(tag), st.text(), st.just(tag("ababa"))), min_size=4), WORDS)
def test_stepwise_pays_what_the_game_would_have_paid_had_it_ended(replies, secret):
    steps = game(replies, secret, guesses=4, penalty=0.3, reward="stepwise")
    for turns, paid in enumerate(itertools.accumulate(step[1] for step in steps), start=1):
        assert paid == pytest.approx(total(game(replies, secret, guesses=turns, penalty=0.3)))


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        (f"I say {tag('CRANE')}.", 2.2),
        (tag("slate") + tag("crane"), 2.0),
        (f"<think>{tag('slate')}</think>{tag('crane')}", 2.2),
        (f"<think>{tag('crane')}</think>", 0),
        (f"<think>{tag('crane')}", 0),
        ("<guess>crane</guess>", 0),
        (tag("cranes"), 0),
        (tag("cran\u212a"), 0),
        ("crane", 0),
    ],
)
def test_the_last_tag_outside_the_reasoning_counts(reply, reward):
    assert total(game([reply], guesses=1)) == pytest.approx(reward)


def test_the_bare_format_takes_one_word():
    assert total(game([" Crane\n"], format="bare")) == pytest.approx(2.2)
    assert total(game(["is it crane"], format="bare", guesses=1)) == 0


def test_each_foul_costs_a_turn_and_the_penalty():
    replies = ["what?", tag("music"), tag("music"), tag("zzzzz")]
    free = game(replies, "apple", words=SIX, guesses=4)
    strict = game(replies, "apple", words=SIX, guesses=4, penalty=0.5, check_dictionary=True)
    assert total(free) == pytest.approx(0.15) and total(strict) == pytest.approx(0.15 - 1.5)
    assert "already" in strict[2][0] and "not in the list" in strict[3][0]
    assert "X X X X X" in free[3][0]


def test_the_state_key_is_the_possible_words_and_the_guesses_left():
    def key(*guesses):
        return game([tag(guess) for guess in guesses], "apple", words=SIX)[-1][4]["state"]

    assert key("zzzzz") == key("qqqqq") != key("music") != key("house")
    assert key("music", "zzzzz") == key("zzzzz", "music") != key("music")


def test_a_large_list_holds_words_out_and_a_short_one_does_not():
    train, held_out = ({secret_of(n, split) for n in range(1500)} for split in ("train", "eval"))
    assert len(held_out) == 95 and len(train) > 600 and not train & held_out
    for split in ("train", "eval"):
        assert {secret_of(n, split, words=SIX) for n in range(60)} == set(SIX)


@pytest.mark.parametrize(
    ("skill", "scrambled", "low", "high"),
    [(1.0, False, 0.97, 1), (0.4, False, 0.6, 0.8), (0.0, False, 0.2, 0.3), (1.0, True, 0.2, 0.3)],
)
def test_the_teacher_beats_the_blind_ceiling_by_reading_feedback(skill, scrambled, low, high):
    env, wins = Wordle(words=12, guesses=3, scramble_feedback=scrambled), 0
    rng = np.random.default_rng(10_000)
    for seed in range(1000):
        env.reset(seed=seed)
        over = False
        while not over:
            _, _, over, _, info = env.step(env.demonstrate(skill, rng))
        wins += info["success"]
    assert low <= wins / 1000 <= high


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_word_file_as_people_save_it(encoding, tmp_path):
    (file := tmp_path / "words.txt").write_bytes("Apple \r\n\r\nHOUSE\r\napple".encode(encoding))
    assert "one of: apple, house." in Wordle(words=str(file)).reset(seed=0)[0]
    file.write_bytes("apple\nhouses\n".encode(encoding))
    with pytest.raises(InputError, match=r"words\.txt, line 2: 'houses'"):
        Wordle(words=str(file))


@pytest.mark.parametrize(
    "text",
    [
        "apple;house\n",
        "apple\t\nhouse\t\n",
        '"apple", "house",',
        "我的单词\n\n Word \napple\nhouse",
        "My list\nrank;WORD\n1;apple\n2;house\n",
        'hint,word\n"fruit, green",apple\n"rock, black",house',
    ],
)
def test_a_word_list_from_a_spreadsheet(text, tmp_path):
    (file := tmp_path / "words.csv").write_text(text)
    assert "one of: apple, house." in Wordle(words=str(file)).reset(seed=0)[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\nWords\napple", "line 2: is 'words' a header"),
        ("crane\nword\nslate", "line 2: 'word'"),
        ("crane,slate,word\nabout,other,plane", "line 1: 'word'"),
        ("id,word\nslate", "line 2: 1 cells"),
        ("My list\ncrane", "line 1: 'My list'"),
    ],
)
def test_an_ambiguous_word_list_is_refused(text, message, tmp_path):
    (file := tmp_path / "words.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        Wordle(words=str(file))


def test_the_example_game_is_the_same_for_every_secret():
    env = gymnasium.make("wordle", words=SIX, example_game=True, prompt="{{ guesses }} tries")
    opening = env.reset(seed=0)[0]
    assert [message.content for message in opening[:2]] == ["6 tries", tag("apple")]
    assert all(env.reset(seed=seed)[0] == opening for seed in range(1, 10))


def test_the_teacher_finds_an_answer_that_is_not_among_the_words():
    env, over = Wordle(words=SIX, check_dictionary=True), False
    env.reset(seed=0, options={"task": {"answer": "fjord"}})
    while not over:
        _, _, over, _, info = env.step(env.demonstrate(1.0, np.random.default_rng(0)))
    assert info["success"]
