"""Named parts of a function's reward, and calls that are not trained."""

import openai
import pytest
from support import read_metrics
from test_gateway import HELLO, client_at

import agentrl


async def with_a_helper(task, base_url):
    async with client_at(base_url) as client:
        with pytest.raises(openai.BadRequestError, match="did you mean 'untrained'"):
            await client.chat.completions.create(model="Untrainned", messages=HELLO)
        for model in ("untrained", "trained", "untrained"):
            chat = [{"role": "user", "content": f"Hello, {model}."}]
            answer = await client.chat.completions.create(model=model, messages=chat)
    letters = len(set(answer.choices[0].message.content))
    return {"reward": letters + 0.5, "rewards": {"letters": letters, "showing_up": 0.5}}


def test_parts_are_stored_and_logged_and_only_the_other_calls_are_trained(recipe):
    recipe["env"] = {"id": "test_gateway_results:with_a_helper"}
    agentrl.train(recipe, run={"steps": 1})
    episodes = [ep for ep in agentrl.read_episodes(recipe["run"]["dir"]) if ep.split == "train"]
    for episode in episodes:
        assert [turn.trained for turn in episode.turns] == [False, True, False]
        assert episode.reward == sum(episode.turns[-1].rewards.values())
    (metrics,) = read_metrics(recipe["run"]["dir"])
    assert metrics["rewards/showing_up"] == pytest.approx(0.5)
    taught = [ep.turns[1] for ep in episodes if ep.turns[1].advantage]
    assert metrics["trainer/trained_tokens"] == sum(len(turn.sampled_ids) for turn in taught) > 0
