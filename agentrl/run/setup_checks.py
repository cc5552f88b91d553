"""Settings that would teach the wrong thing, or nothing. A run that has begun may still go on."""

from collections.abc import Iterator

from agentrl.config.loss import BUILT_IN_CLIPS, LossConfig
from agentrl.config.schema import Recipe
from agentrl.env.registry import env_creator


def objections_to(command: str, recipe: Recipe) -> Iterator[str]:
    if recipe.eval.api_key is not None and recipe.eval.url is None:
        yield "eval.api_key needs eval.url."
    for alone in recipe.members().values():
        yield from _to_task_files(command, alone)
    if command == "train":
        yield from to_training(recipe)


def to_training(recipe: Recipe) -> Iterator[str]:
    loss, trainer = recipe.loss, recipe.trainer
    if recipe.rollout.repetition_penalty != 1:
        yield (
            "rollout.repetition_penalty: the trainer cannot follow it, so the gradient would be "
            "biased. For evaluation alone, set eval.repetition_penalty."
        )
    if loss.kl and loss.kl_form == "k1" and loss.kl_in == "loss":
        yield "loss.kl_form: in the loss, k1 only adds noise. Use k2 or k3, or loss.kl_in=reward."
    if trainer.offload.reference and (not loss.kl or trainer.lora is not None):
        yield "trainer.offload.reference: there is a reference only with loss.kl and without LoRA."
    tasks = recipe.rollout.tasks_per_step
    if trainer.passes == 1 and (trainer.mini_batch_tasks or tasks) >= tasks:
        low, high = BUILT_IN_CLIPS.get(loss.policy, (None, None))
        usual = {"clip_low": low, "clip_high": high, "ratio_guard": None}
        for name, default in (usual | {"dual_clip": LossConfig().dual_clip}).items():
            if getattr(loss, name) not in (None, default):
                yield (
                    f"loss.{name} cannot act: with one optimizer step, the ratio is always 1. Set "
                    f"trainer.mini_batch_tasks below rollout.tasks_per_step ({tasks}), or unset it."
                )


def _to_task_files(command: str, recipe: Recipe) -> Iterator[str]:
    tasks, env = recipe.tasks, recipe.env
    if tasks.train is None and tasks.eval is None:
        if tasks.columns or tasks.drop_duplicates:
            yield "tasks.columns and drop_duplicates need a file in tasks.train or tasks.eval."
    elif env is not None and env.python is None:
        takes = getattr(env_creator(env), "task_files", "any")
        if takes == "none":
            yield f"tasks: {env.id} makes its own tasks, and would ignore the files."
        plays = command == "train" or (command == "sft" and recipe.sft.chats is None)
        if takes == "both" and plays and tasks.train is None:
            yield f"tasks.train is not set, so {env.id} would train on tasks unlike tasks.eval."
