"""TextArena's games. The oracle is the package, played alone as its own README shows."""

import random
import re
import sys

import nltk
import pytest
import textarena
from agentrl_envs.textarena import TextArena
from agentrl_envs.textarena import env as adapter

import agentrl

# Each one-player game that needs no download and no other model, with the form of its moves.
# `#` stands for a small number, and `a|b` for a choice.
MOVES = {
    "2048-v0-ultra-easy": "up|down|left|right",
    "Bandit-v0": "red|blue|green|yellow|purple",
    "Blackjack-v0": "hit|stand",
    "Countdown-v0": "# # +|-|*",
    "Crosswords-v0": "# # a|e|s",
    "Cryptarithm-v0": "S|E|N|D|M|O|R|Y #",
    "FifteenPuzzle-v0": "up|down|left|right",
    "FrozenLake-v0-random": "up|down|left|right",
    "GuessTheNumber-v0": "#",
    "LightsOut-v0": "# #",
    "LogicPuzzle-v0": "alice|bob monday|tuesday X|O",
    "Mastermind-v0": "1|2 3|4 5 6",
    "Minesweeper-v0": "# #",
    "PegJump-v0": "4|6 1",
    "RushHour-v0": "A+|A-|B+|B-|X+|X-",
    "Secretary-v0": "accept|continue",
    "Set-v0": "#, #, #",
    "Slitherlink-v0": "h|v # #",
    "Sokoban-v0": "up|down|left|right",
    "Sudoku-v0-very-easy": "# # #",
    "ThreeCardMonte-v0": "#",
    "TowerOfHanoi-v0": "A|B|C A|B|C",
}


def replies(form, seed):
    rng = random.Random(seed)
    for _ in range(250):
        words = (rng.choice(word.split("|")) for word in form.split())
        move = re.sub("#", lambda _: str(rng.randrange(1, 5)), " ".join(words))
        yield rng.choices([f"I play [{move}].", move, "Let me think."], [12, 6, 1])[0]


def played_alone(name, seed, moves, **options):
    """The text that the game wrote, and the reward after each move."""
    game, rewards = textarena.make(name, **options), []
    game.reset(num_players=1, seed=seed)
    for move in moves:
        is_over, _ = game.step(move)
        rewards.append(game.close()[0][0] if is_over else 0)
        if is_over:
            break
    if isinstance(rewards[-1], str):  # the game gave its reward as the reason, and the reverse
        rewards[-1] = float(game.close()[1][0]["reason"].split()[-1])
    if name == "Bandit-v0" and not game.close()[1][0]["invalid_move"]:  # it gave the regret
        rewards[-1] = -rewards[-1] or 1
    return [text for sender, text in game.state.logs if sender == textarena.GAME_ID], rewards


@pytest.mark.parametrize("name", MOVES)
def test_interleaved_games_equal_the_package_played_alone(name):
    seeds = (0, 1) if name.startswith(("RushHour", "Sokoban")) else range(6)  # slow to generate
    envs = {seed: TextArena(game=name) for seed in seeds}
    untouched = random.getstate()
    shown = {seed: [env.reset(seed=seed)[0]] for seed, env in envs.items()}
    moves = {seed: replies(MOVES[name], seed) for seed in seeds}
    rewards = {seed: [] for seed in seeds}
    while envs:
        for seed, env in list(envs.items()):
            text, reward, is_over, _, info = env.step(next(moves[seed]))
            shown[seed].append(text)
            rewards[seed].append(reward)
            assert info["success"] == (reward >= 1) and "error" not in info
            if is_over:
                del envs[seed]
    assert random.getstate() == untouched
    for seed in seeds:
        written, expected = played_alone(name, seed, replies(MOVES[name], seed))
        assert rewards[seed] == expected
        assert "\n".join(filter(None, shown[seed])).startswith("\n".join(written))
        assert "".join(shown[seed]).count("I play") == "".join(written).count("I play")


def test_the_bandits_best_button_earns_the_most():
    rewards = {}
    for button in MOVES["Bandit-v0"].split("|"):
        env, is_over = TextArena(game="Bandit-v0"), False
        env.reset(seed=0)
        while not is_over:
            _, rewards[button], is_over, _, _ = env.step(f"[{button}]")
    chances = env._game.state.game_state["ground_truth"]
    assert sorted(rewards, key=rewards.get) == sorted(chances, key=chances.get)
    assert max(rewards.values()) == 1 and sorted(rewards.values())[-2] < 0


DUELS = {
    "ColonelBlotto-v0": "A#|A1# B# C#",
    "ConnectFour-v0": "#",
    "GameOfPureStrategy-v0": "#|5|6|7|8|9|10|J|Q|K",
    "IteratedPrisonersDilemma-v0": "cooperate|defect",
    "IteratedRockPaperScissors-v0": "rock|paper|scissors",
    "IteratedRockPaperScissors-v0-train": "rock|paper|scissors",
    "KuhnPoker-v0-short": "check|bet|call|fold",
    "LiarsDice-v0-small": "Bid: #, #",
    "Nim-v0": "0|1|2 1|1|2",
    "PigDice-v0": "roll|roll|hold",
    "SimpleNegotiation-v0": "Accept|Deny|Hello",
    "Snake-v0": "up|down|left|right",
    "TicTacToe-v0": "0|1|2|3|4|5|6|7|8",
}


@pytest.mark.parametrize("name", DUELS)
def test_two_players_move_see_and_earn_as_in_the_package(name):
    for seed in range(6):
        env, moves = TextArena(game=name, players=2), list(replies(DUELS[name], seed))
        text, info = env.reset(seed=seed)
        game = textarena.make(name)
        game.reset(num_players=2, seed=seed)
        for move in moves:
            player, history = game.get_observation()
            assert info["role"] == f"player{player}"
            # The other's reply is shown only where the package shows it.
            said = re.findall(r"^\[Player \d\] (.*)", text, re.M)
            assert all(reply in history for reply in said)
            assert said or "I play" not in text
            text, rewards, is_over, _, info = env.step(move)
            assert game.step(move)[0] == is_over
            earned = game.close()[0] if is_over else {0: 0, 1: 0}
            assert rewards == {"player0": earned[0], "player1": earned[1]}
            if is_over:
                break
        assert is_over and info["success"] == {role: of == 1 for role, of in rewards.items()}


def test_a_two_player_game_is_checked_and_played(recipe, endpoint):
    endpoint.answer = lambda body: "[4]"
    env = {"id": "textarena", "options": {"game": "TicTacToe-v0", "players": 2}}
    agentrl.check_env("textarena", env={"options": env["options"]}, skip=["signal"])
    result = agentrl.evaluate(recipe, env=env, eval={"url": endpoint.url})
    # The centre is taken, so the second player's move is invalid.
    assert [of["reward"] for of in result["roles"].values()] == [1, -1]


def test_options_reach_the_game_and_a_puzzle_from_the_constructor_follows_the_seed():
    def opening(seed):
        drawn = {"numbers": None, "target": None}
        return TextArena(game="Countdown-v0", options=drawn).reset(seed=seed)[0]

    assert opening(1) == opening(1) != opening(2)
    env = TextArena(game="GuessTheNumber-v0", options={"min_number": 7, "max_number": 7})
    env.reset(seed=0)
    assert env.step("[7]")[1:4] == (1, True, False)


def test_a_reply_that_breaks_the_games_parser_is_an_invalid_move():
    env = TextArena(game="GuessTheNumber-v0")
    env.reset(seed=0)
    text, _, is_over, _, info = env.step("9" * 5000)
    assert "invalid move" in text and not is_over and info["error"].startswith("ValueError")
    _, reward, is_over, _, info = env.step("9" * 5000)
    assert (reward, is_over, info["metrics"]) == (0, True, {"unreadable": 2, "invalid_move": 1})


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_a_word_game_reads_nltks_data_and_never_downloads(tmp_path, monkeypatch):
    monkeypatch.setattr(nltk, "download", lambda *_, **__: pytest.fail("It downloads."))
    monkeypatch.setattr(nltk.data, "path", [str(tmp_path)])
    with pytest.raises(agentrl.InputError, match=r"python -m nltk\.downloader words"):
        TextArena(game="Hangman-v0")
    (tmp_path / "corpora/words").mkdir(parents=True)
    (tmp_path / "corpora/words/en-basic").write_text("apple\nriver\nstone\n")
    totals = []
    for seed in range(6):
        env, moves = TextArena(game="Hangman-v0"), [f"[{letter}]" for letter in "eaplbcdfgh"]
        env.reset(seed=seed)
        _, expected = played_alone("Hangman-v0", seed, moves)
        assert [env.step(move)[1] for move in moves[: len(expected)]] == expected
        totals.append(expected[-1])
    assert min(totals) < max(totals) == 1


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"game": "Sudoku"}, "no game 'Sudoku'. Did you mean 'Sudoku-v0'"),
        ({"game": "Sudoku-v0", "options": {"clue": 3}}, "no option 'clue'. Did you mean 'clues'"),
        ({"game": "TicTacToe-v0"}, "does not start with env.options.players=1"),
        ({"game": "Sudoku-v0", "players": 2}, "does not start with env.options.players=2"),
        ({"game": "SecretMafia-v0"}, "between 5 and 15"),
    ],
)
def test_a_wrong_recipe_is_refused(options, said):
    with pytest.raises(agentrl.InputError, match=said):
        TextArena(**options)


def test_without_the_package_it_says_what_to_install(monkeypatch):
    adapter._check.cache_clear()
    monkeypatch.setitem(sys.modules, "textarena", None)
    with pytest.raises(agentrl.InputError, match="pip install 'textarena"):
        TextArena(game="Sudoku-v0")


@pytest.mark.filterwarnings("ignore:.*signal")  # made-up moves are rarely legal
@pytest.mark.parametrize("name", ["Blackjack-v0", "Countdown-v0", "FrozenLake-v0"])
def test_check_env_passes(name):
    agentrl.check_env("textarena", env={"options": {"game": name}})
