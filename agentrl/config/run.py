"""Recipe keys for a run's length, folder and logs."""

from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from agentrl.config.section import Section, Text

ExportDtype = Literal["fp32", "bf16", "own"]
TrackerMode = Literal["online", "offline"]

_PROJECT = "agentrl"


class RunConfig(Section):
    dir: Text | None = None
    """The run folder. By default under `runs/`, named after the recipe and any seed but 0."""
    steps: PositiveInt | None = None
    """The run's length. 100 unless `epochs` is set."""
    epochs: PositiveInt | None = None
    """The run's length, in passes over `tasks.train` or `sft.chats`."""
    sampled_tokens: PositiveInt | None = None
    """End before `steps` or `epochs`, with the step in which training has sampled this many."""
    seed: NonNegativeInt = 0
    """Decides the training tasks, their order and their sampling, but nothing in evaluation."""
    fork_from: Text | None = None
    """Another run's folder, or a checkpoint in it, to go on from under this recipe."""
    accept: Annotated[list[Text], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)] = []
    """Keys whose changed value or file a resumed run is to take. It is not stored."""
    save_every: PositiveInt = 10
    """Steps between checkpoints. The last step is always saved."""
    keep_checkpoints: PositiveInt = 2
    """Older ones are deleted."""
    keep_best: Literal["success", "reward"] | None = None
    """Also keep a checkpoint of the evaluated step that did best by this. See `eval.every`."""
    export_dtype: ExportDtype = "fp32"
    """Of the run's `model/`. `own` is that of the files in `model.path`."""
    keep_episodes: PositiveInt | None = None
    """The latest steps whose training episodes are kept, beside step 1's. By default all."""
    wandb: TrackerMode | None = None
    """Also log to Weights & Biases: `online`, or `offline` into the run folder."""
    swanlab: TrackerMode | None = None
    """Also log to SwanLab: `online`, or `offline` into the run folder."""
    project: Annotated[str, Field(pattern=r"^[A-Za-z0-9_+.-]{1,100}$")] = _PROJECT
    """The project at Weights & Biases and at SwanLab."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("set steps or epochs, not both (run.steps=null unsets steps)")
        if self.sampled_tokens and not (self.steps or self.epochs):
            raise ValueError("sampled_tokens needs steps or epochs, as the most that it may take")
        return self

    @model_validator(mode="after")
    def _project_has_a_tracker(self) -> Self:
        if self.project != _PROJECT and not self.trackers():
            raise ValueError("project needs wandb or swanlab")
        return self

    def trackers(self) -> dict[str, TrackerMode]:
        modes = {"wandb": self.wandb, "swanlab": self.swanlab}
        return {name: mode for name, mode in modes.items() if mode is not None}
