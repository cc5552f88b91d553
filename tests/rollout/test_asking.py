"""An agent that asks the policy: its asides are turns, exact to the token, that no env sees."""

import asyncio
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
from agentrl_agents.chat import ChatAgent
from plugins import Counted, Vowels
from support import (
    ScriptedEngine,
    agent_loop,
    chat_format,
    load_oracle,
    oracle_logprobs,
    play,
    read_metrics,
    write_lines,
)
from transformers import AutoTokenizer

import agentrl
from agentrl import Action, Agent, Ending, InputError, Message
from agentrl.advantages.shaping import charge_cuts
from agentrl.config.playing import JudgeConfig
from agentrl.env.tasks.source import Task
from agentrl.rollout.agent import watched
from agentrl.rollout.groups import cancel_all
from agentrl.rollout.judging.judge import Judge
from agentrl.rollout.replay import check_replay

QUESTION = Message("user", "Sum up.")


class Summarizer(Agent):
    async def rewrite(self, history):
        if len(history) < 5:
            return None
        summary = await self.ask([*history, QUESTION])
        return [history[0], summary.message, history[-1]]


class Echo(agentrl.Env):
    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return "Go.", {"state": "0"}

    def step(self, action):
        self.steps += 1
        return f"Saw {action}.", -1.0, False, False, {"state": str(self.steps)}


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model)


@pytest.fixture(scope="module")
def chat(tokenizer):
    return chat_format(tokenizer)


def loop_of(chat, agent, engine=None, timeout=60, **limits):
    engine = engine or ScriptedEngine([chat.written_reply(text) for text in "abcdefgh"])
    return agent_loop(chat, engine, Echo, watched(agent, timeout), **{"max_turns": 3} | limits)


def test_a_summary_is_a_turn_whose_ids_stand_in_the_next_context(chat, tokenizer):
    odd = [token for letter in "word" for token in tokenizer.encode(letter)]
    assert odd != tokenizer.encode("word")
    replies = [chat.written_reply(text) for text in "ab"] + [[*odd, tokenizer.eos_token_id]]
    loop = loop_of(chat, Summarizer, engine := ScriptedEngine([*replies, chat.written_reply("c")]))
    episode = play(loop)
    *_, summary, last = turns = episode.turns
    assert [turn.aside for turn in turns] == [False, False, True, False]
    assert (episode.ending, episode.reward, summary.reward) == (Ending.MAX_TURNS, -3, 0)
    assert [turn.state for turn in turns] == ["0", "1", "aside 0 in 2", "2"]
    assert [turn.context_ids for turn in turns] == [list(r.prompt_ids) for r in engine.requests]
    assert len({request.seed for request in engine.requests}) == 4
    assert not summary.opens_row and last.opens_row
    assert tokenizer.decode(summary.context_ids).endswith(
        "<|user|>Saw b.<|end|><|user|>Sum up.<|end|><|assistant|>"
    )
    before, after = "<|user|>Go.<|end|><|assistant|>", "<|end|><|user|>Saw b.<|end|><|assistant|>"
    assert last.context_ids == tokenizer.encode(before) + odd + tokenizer.encode(after)
    asyncio.run(check_replay(loop.env_config, loop.pool, episode))


def test_every_method_may_be_async_and_a_question_leaves_the_history_alone(chat, tokenizer):
    class Planner(Agent):
        async def observe(self, observation, info):
            both = await asyncio.gather(*(self.ask([Message("user", q)]) for q in "12"))
            return [Message("user", observation + "".join(each.answer for each in both))]

        async def act(self, reply):
            await asyncio.sleep(0)
            return Action(reply.answer.upper())

    turns = play(loop_of(chat, Planner, max_turns=2)).turns
    assert [turn.action for turn in turns] == list("abCdeF")
    assert tokenizer.decode(turns[4].context_ids) == "<|user|>2<|end|><|assistant|>"
    assert tokenizer.decode(turns[5].context_ids) == (
        "<|user|>Go.ab<|end|><|assistant|>c<|end|><|user|>Saw C.de<|end|><|assistant|>"
    )


def test_a_run_trains_its_summaries_with_the_gradient_of_their_own_contexts(recipe, tiny_model):
    recipe |= {"env": {"id": Counted}, "agent": {"id": Summarizer}, "eval": {"tasks": 0}}
    recipe["rollout"] |= {"max_turns": 4, "tasks_per_step": 1}
    agentrl.train(recipe, run={"steps": 1})
    turns = [turn for ep in agentrl.read_episodes(recipe["run"]["dir"]) for turn in ep.turns]
    assert sum(turn.aside and turn.advantage != 0 for turn in turns) == 8
    oracle, tokens = load_oracle(tiny_model), sum(len(turn.sampled_ids) for turn in turns)
    for turn in turns:
        logprobs = oracle_logprobs(oracle, turn.context_ids, turn.sampled_ids)
        assert logprobs.tolist() == pytest.approx(turn.logprobs, abs=1e-4)
        (-turn.advantage * logprobs.sum() / tokens).backward()
    norm = torch.cat([each.grad.flatten() for each in oracle.parameters()]).norm()
    (line,) = read_metrics(recipe["run"]["dir"])
    assert line["trainer/trained_tokens"] == tokens
    assert line["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)


@pytest.mark.parametrize("hooks", [False, True])
def test_branches_replay_asides_and_sample_them_again(recipe, hooks):
    recipe |= {"env": {"id": Counted, "options": {"hooks": hooks}}, "agent": {"id": Summarizer}}
    recipe["rollout"] |= {"max_turns": 4, "tasks_per_step": 1, "group_size": 7}
    with agentrl.Session(recipe, eval={"tasks": 0}, rollout={"branching": {"roots": 1}}) as session:
        ((root, *branches),) = session.rollout()
    assert sorted(branch.parent.turns for branch in branches) == list(range(6))
    for branch in branches:
        shared = branch.parent.turns
        assert branch.turns[:shared] == root.turns[:shared] and len(branch.acted_turns) == 4
        assert branch.turns[shared].context_ids == root.turns[shared].context_ids
        assert branch.turns[shared].sampled_ids != root.turns[shared].sampled_ids
        assert int(branch.final_observation.split()[0]) == round(10 * branch.reward)


def test_a_judge_and_the_charge_for_a_cut_go_by_the_actions(chat, endpoint):
    endpoint.answer = lambda body: "Score: 1"
    judge = Judge(JudgeConfig(url=endpoint.url, model="j", scope="turn", prompt="{{ messages }}"))
    episode = play(replace(loop_of(chat, Summarizer), judge=judge))
    assert ["judge" in turn.rewards for turn in episode.turns] == [True, True, False, True]
    assert len(endpoint.requests) == 3 and "Sum up" not in str(endpoint.requests)

    class Verbose(Agent):
        async def rewrite(self, history):
            await self.ask([Message("user", "x " * 100 * (len(history) > 1))])

    episode = play(loop_of(chat, Verbose, max_context=64))
    charge_cuts([episode], max_turns=3)
    assert (episode.ending, len(episode.turns), episode.reward) == (Ending.CONTEXT_FULL, 2, -3)


def test_the_wait_for_the_policy_is_not_the_agents_time(chat):
    class Slow(ScriptedEngine):
        async def generate(self, request):
            await asyncio.sleep(0.6 * (len(self.requests) == 2))
            return await super().generate(request)

    engine = Slow([chat.written_reply("a")])
    assert play(loop_of(chat, Summarizer, engine, timeout=0.4)).ending is Ending.MAX_TURNS


async def forever(agent):
    while True:
        await agent.ask([QUESTION])


async def leaves(agent):
    agent.task = asyncio.create_task(agent.ask([QUESTION]))
    await asyncio.sleep(0)


async def changes_tools(agent):
    await agent.ask([QUESTION])
    agent.tools = [{"name": "late"}]
    return [QUESTION]


@pytest.mark.parametrize(
    ("method", "does", "problem"),
    [
        ("rewrite", forever, "over 32 times"),
        ("rewrite", leaves, "without waiting"),
        ("rewrite", lambda agent: agent.ask("Sum up."), "a list of Messages"),
        ("rewrite", lambda agent: asyncio.sleep(60), "rewrite took over env.timeout"),
        ("rewrite", lambda agent: 1 / 0, "raised ZeroDivisionError"),
        ("act", lambda agent: agent.ask([QUESTION]), "only in start, observe and rewrite"),
        ("start", changes_tools, "before it first asks"),
    ],
)
def test_an_agent_that_misbehaves_fails_its_episode(chat, method, does, problem):
    async def misbehave(self, *arguments):
        return await does(self)

    agent, timeout = type("Odd", (Agent,), {method: misbehave}), 0.1 if "took" in problem else 60
    episode = play(loop_of(chat, agent, timeout=timeout))
    assert episode.ending is Ending.AGENT_ERROR and problem in episode.error


def test_an_agent_cannot_hide_that_the_engine_failed(chat):
    class Down(ScriptedEngine):
        async def generate(self, request):
            reply = await super().generate(request)
            if len(self.requests) == 1:
                raise ConnectionError("down")
            return reply

    class Careless(Agent):
        async def rewrite(self, history):
            with suppress(Exception):
                await self.ask(history)

    assert play(loop_of(chat, Careless, Down([[5]]))).ending is Ending.ENGINE_ERROR


def test_an_endpoint_and_check_env_answer_an_agents_questions(recipe, endpoint, tiny_model):
    endpoint.answer = lambda body: f"{len(body['messages'])} messages"
    recipe |= {"env": {"id": Counted}, "agent": {"id": Summarizer}}
    agentrl.evaluate(recipe, eval={"url": endpoint.url, "tasks": 1})
    chats = [[m["content"] for m in body["messages"]] for *_, body in endpoint.requests]
    assert [len(each) for each in chats] == [1, 3, 6, 3] and chats[3][1] == "6 messages"
    agentrl.check_env(
        Vowels,
        tokenizer=tiny_model,
        skip=["rows", "budget", "signal", "exploits"],
        agent={"id": Summarizer},
    )


def test_what_cannot_wait_or_answer_refuses_the_agent(recipe, tmp_path, chat):
    async def function(task, base_url):
        return 0

    class AsyncSpell(Agent):
        async def spell(self, action):
            return action

    class AsyncObserve(ChatAgent):
        async def observe(self, observation, info):
            return []

    recipe["agent"], recipe["eval"] = {"id": Summarizer}, {"tasks": 0}
    row = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}
    with pytest.raises(InputError, match=r"SFT on sft\.chats cannot wait"):
        agentrl.sft(recipe, sft={"chats": write_lines(tmp_path / "chats.jsonl", [row])})
    with pytest.raises(InputError, match="the gateway cannot wait"):
        agentrl.train(recipe, env={"id": function})
    with pytest.raises(InputError, match="cannot be async"):
        agentrl.train(recipe, agent={"id": AsyncSpell})
    assert "subclass agentrl.Agent" in play(loop_of(chat, AsyncObserve)).error
    with pytest.raises(agentrl.RunError, match="a teacher knows only actions"):
        agentrl.sft(recipe, env={"id": Taught}, sft={"batch_size": 1})


class Taught(Echo):
    def demonstrate(self, skill, rng):
        return "a"


def test_an_episode_that_is_cancelled_as_it_asks_drops_its_request(chat):
    class Stuck:
        async def generate(self, request):
            asked.set()
            try:
                await asyncio.sleep(60)
            finally:
                dropped.append(request)

    class Asks(Agent):
        async def rewrite(self, history):
            await self.ask(history)

    async def run():
        playing = loop_of(chat, Asks, Stuck()).play(Task("train", 0, 0, None), 0, 1)
        episode = asyncio.create_task(playing)
        await asked.wait()
        await cancel_all([episode])
        assert episode.cancelled() and len(dropped) == 1

    asked, dropped = asyncio.Event(), []
    asyncio.run(run())
