"""The model that ARE's judge asks. ARE's own client lower-cases the verdicts that it looks for."""

import re
from typing import Any

from openai import OpenAI  # comes with ARE

_VERDICT = re.compile(r"\[\[(True|False|Success|Failure)\]\]", re.IGNORECASE)
_FINISHED = (None, "stop", "eos", "eos_token", "end_turn", "stop_sequence")


class JudgeModel:
    def __init__(self, url: str, model: str, api_key: str | None) -> None:
        # With no key given, the client would send this endpoint $OPENAI_API_KEY.
        self._client = OpenAI(base_url=url, api_key=api_key or "none", max_retries=3)
        self._model = model
        self.failure: str | None = None

    def __call__(self, messages: list[Any], **_: Any) -> tuple[str | None, None]:
        try:
            completion = self._client.chat.completions.create(
                model=self._model, messages=messages, temperature=0
            )
            reply = (completion.choices[0].message.content or "").rpartition("</think>")[2]
        except Exception as error:
            self.failure = f"{type(error).__name__}: {error}"
            return None, None
        if completion.choices[0].finish_reason not in _FINISHED:
            self.failure = f"it was cut off at {reply[-200:]!r}"
            return None, None
        if not _VERDICT.search(messages[0]["content"]):  # this prompt asks for no verdict
            return reply, None
        if not (verdicts := _VERDICT.findall(reply)):
            self.failure = f"it said {reply[-200:]!r}"
            return None, None
        # Only the worst: it may quote the agent's own, and ARE passes any mention of a good one.
        bad = [each for each in verdicts if each.lower() in ("false", "failure")]
        return f"[[{(bad or verdicts)[-1].capitalize()}]]", None

    def close(self) -> None:
        self._client.close()
