"""Recipe keys for what credit asks of models."""

import re
from typing import Self

from pydantic import PositiveFloat, model_validator

from agentrl.config.section import Options, Section, Text, Url

POLICY, REFERENCE, TEACHER = "policy", "reference", "teacher"


class ScoringModel(Section):
    model: Text
    """A model's name or folder, to hold in the trainer. With `url`, its name there."""
    url: Url | None = None
    """A vLLM server that serves the model."""
    api_key: Text | None = None
    """For `url`. Best given as `${oc.env:NAME}`."""

    @property
    def is_held(self) -> bool:
        """Whether the trainer must load it."""
        return self.url is None and self.model != POLICY

    @model_validator(mode="after")
    def _key_is_for_a_server(self) -> Self:
        if self.api_key is not None and self.url is None:
            raise ValueError("api_key needs url")
        return self


class DistillConfig(ScoringModel):
    weight: PositiveFloat = 1.0
    """Times the teacher's log-prob less the policy's, it is added to each token's advantage."""
    hint: Text | None = None
    """A template that sees `task`, `info` and `feedback`, whose text only the teacher is shown.
    With it, `model: policy` makes the policy its own teacher."""

    @model_validator(mode="after")
    def _teacher_knows_more(self) -> Self:
        if self.url is None and self.model == POLICY and self.hint is None:
            raise ValueError("model: policy needs a hint, or the teacher would be the student")
        if found := re.search(r"(?<!\{)\{(task|info|feedback)\b[^{}]*\}", self.hint or ""):
            raise ValueError(f"a hint is jinja2, which needs two braces: {{{found[0]}}}")
        return self


class ScorerConfig(Section):
    id: Text
    """`file.py:function`, `module:function`, or an entry point in `agentrl.scorers`."""
    options: Options = {}
    """Its further arguments."""
    models: dict[Text, ScoringModel] = {}
    """Other models for it to ask, each under a name of your choice."""

    @model_validator(mode="after")
    def _names_are_free(self) -> Self:
        if taken := sorted(self.models.keys() & {POLICY, REFERENCE, TEACHER}):
            raise ValueError(f"models.{taken[0]}: that name is the run's. Choose another")
        return self
