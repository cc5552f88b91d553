"""Recipe keys for a run's length, folder and logs."""

from typing import Self

from pydantic import (
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from agentrl.config.section import Section, Text


class RunConfig(Section):
    dir: Text | None = None
    """The run folder. By default under `runs/`, named after the recipe and any seed but 0."""
    steps: PositiveInt | None = None
    """The run's length. 100 unless `epochs` is set."""
    epochs: PositiveInt | None = None
    """The run's length, in passes over `tasks.train` or `sft.chats`."""
    seed: NonNegativeInt = 0
    """Decides the tasks, their order and all sampling."""
    save_every: PositiveInt = 10
    """Steps between checkpoints. The last step is always saved."""
    keep_checkpoints: PositiveInt = 2
    """Older ones are deleted."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("set steps or epochs, not both (run.steps=null unsets steps)")
        return self
