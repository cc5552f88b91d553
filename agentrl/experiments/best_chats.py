"""A run's best episodes as chats in OpenAI's form, for `sft.chats` or any other trainer."""

import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agentrl.digests import digest_of
from agentrl.episode import Episode, Message, Turn
from agentrl.errors import InputError
from agentrl.rollout.conversations import sent_call
from agentrl.rollout.formats.reply_format import Reply, reply_format_of
from agentrl.store import atomic
from agentrl.store.episode_files import read_step, read_table
from agentrl.store.saved_run import SavedRun


def write_best_chats(run: SavedRun, target: Path, share: float, steps: range | None) -> str:
    """Returns what it wrote, and what it left out."""
    if os.path.lexists(target := target.expanduser()):
        raise InputError(f"--to: {target} exists already. Delete it, or name another file.")
    if target.suffix not in (".jsonl", ".ndjson"):
        raise InputError(
            f"--to: chats are written as JSON Lines. Name a .jsonl file, not {target}."
        )
    if run.files("eval") and not run.files("train"):
        raise InputError(
            f"{run.folder} has only evaluation episodes. SFT on those would train on the tasks "
            "that measure it."
        )
    counts, written = Counter[str](), set[str]()
    with atomic.replacing(target) as partial, partial.open("w", encoding="utf-8") as file:
        for episode in _best(run.played(steps), share):
            line = json.dumps(_chat(episode), ensure_ascii=False)
            if flaw := _flaw(episode) or ("were repeats" if digest_of([line]) in written else None):
                counts[flaw] += 1
                continue
            written.add(digest_of([line]))
            print(line, file=file)
        left_out = "".join(f" {count} {flaw}, and are left out." for flaw, count in counts.items())
        if not written:
            raise InputError(f"{run.folder} has no episodes to write.{left_out}")
    return f"Wrote {len(written)} chats to {target}.{left_out}"


def _best(files: dict[int, Path], share: float) -> Iterator[Episode]:
    """By reward, among each environment's and role's own, since theirs are on different scales."""
    ranked = defaultdict(list)
    for step, path in files.items():
        rows = read_table(path, ["member", "role", "error", "reward"]).to_pylist()
        for place, row in enumerate(rows):
            if row["error"] is None:
                ranked[row["member"], row["role"]].append((row["reward"], step, place))
    chosen = {
        (step, place)
        for own in ranked.values()
        for _, step, place in sorted(own, reverse=True)[: math.ceil(share * len(own))]
    }
    for step in sorted({step for step, _ in chosen}):
        yield from (ep for n, ep in enumerate(read_step(files[step])) if (step, n) in chosen)


def _flaw(episode: Episode) -> str | None:
    if episode.success is False:
        return "were no success"
    if not any(map(_is_sound, episode.turns)):
        return "had only cut or malformed replies"
    if any(turn.aside for turn in episode.turns):
        return "had replies that their agent asked for"
    if not episode.tools and any(turn.action.tool_calls for turn in episode.turns):
        return "were stored without their tools' schemas"
    # A gateway's function sees no `step`, and where it opens a row it has begun another chat.
    is_a_function = episode.env_id is not None and episode.turns[0].env_reward is None
    if is_a_function and any(
        turn.kept < episode.turns[0].context_length for turn in episode.turns[1:]
    ):
        return "were several chats"
    return None


def _is_sound(turn: Turn) -> bool:
    return not turn.action.cut_off and not any(call.error for call in turn.action.tool_calls)


def _chat(episode: Episode) -> dict[str, Any]:
    messages = []
    for turn in episode.turns:
        seen = turn.observation
        for message in [Message("user", seen)] if isinstance(seen, str) else seen:
            messages.append(_sent(message) | ({"weight": 0} if message.role == "assistant" else {}))
        messages.append(_reply(turn))
    more = {"tools": episode.tools, "task": episode.task}
    return {"messages": messages} | {name: value for name, value in more.items() if value}


def _reply(turn: Turn) -> dict[str, Any]:
    """One that was cut off or malformed is context alone."""
    if not _is_sound(turn):
        return {"role": "assistant", "content": turn.reply, "weight": 0}
    calls = turn.action.tool_calls
    message = _sent(
        Message("assistant", str(turn.action) if calls else turn.answer, tool_calls=calls)
    )
    tags = reply_format_of(turn.reply.removesuffix(turn.answer))
    reasoning = tags.reasoning(Reply(turn.reply, turn.answer))
    message |= {} if turn.trained else {"weight": 0}
    return message | ({"reasoning_content": reasoning} if reasoning else {})


def _sent(message: Message) -> dict[str, Any]:
    more = {
        "tool_call_id": message.tool_call_id,
        "tool_calls": list(map(sent_call, message.tool_calls)),
    }
    return {"role": message.role, "content": message.content} | {k: v for k, v in more.items() if v}
