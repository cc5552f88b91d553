"""Settings that cannot work are refused. Those that would teach the wrong thing, or nothing, are
objected to: a run that has begun may still go on with them.
"""

from collections.abc import Iterator

from agentrl.advantages.credit import recipe_estimator
from agentrl.config.placement import place
from agentrl.config.schema import Recipe
from agentrl.config.section import MAX_EPISODES
from agentrl.env.registry import env_creator, env_spec
from agentrl.env.tasks.source import Task, TaskSource
from agentrl.errors import InputError
from agentrl.metrics.trackers import check_trackers
from agentrl.run.setup.mixed_env import MixedEnv


def refuse_contradictions(
    command: str, recipe: Recipe, tasks: TaskSource, eval_tasks: list[Task]
) -> None:
    if command != "eval":
        check_trackers(recipe.run)
    place(recipe, recipe.cluster.device or "cpu", trains=command != "eval")
    if command == "train":
        refuse_idle_keys(recipe)
    if len(eval_tasks) * recipe.eval.samples > MAX_EPISODES:
        raise InputError(f"eval.samples: an evaluation has at most {MAX_EPISODES:,} episodes.")
    if command == "eval" and not eval_tasks:
        raise InputError("eval.tasks: 0 leaves nothing to evaluate.")
    if command != "eval" and recipe.run.keep_best and not eval_tasks:
        raise InputError("run.keep_best needs evaluation tasks. Set eval.tasks or tasks.eval.")
    if command != "eval" and recipe.run.epochs and tasks.limit is None:
        raise InputError(
            "run.epochs needs a file in tasks.train: seeds never run out. Set run.steps."
        )
    if command != "eval" and recipe.eval.url is not None:
        raise InputError("eval.url is for `agentrl eval`. Training evaluates the model it trains.")


def needs_critic(recipe: Recipe) -> bool:
    return any(recipe_estimator(member).needs_values for member in recipe.members().values())


def refuse_unusable_credit(member: MixedEnv) -> None:
    recipe = member.recipe
    if recipe.advantage.drop_flat_groups and member.estimator.needs_values:
        raise InputError("advantage.drop_flat_groups: with a critic, no group is flat.")
    if recipe.advantage.drop_flat_groups and member.scorers:
        raise InputError(
            "advantage.drop_flat_groups: it goes by the rewards alone, and would drop groups that "
            "a teacher or a scorer gives credit in."
        )
    if recipe.rollout.branching and member.gateway_agent is not None:
        raise InputError(
            f"rollout.branching: {member.env.id} is a function, and cannot be replayed."
        )
    if recipe.rollout.branching and member.players is not None:
        raise InputError(
            f"rollout.branching: {member.env.id} has several roles, and cannot branch."
        )
    if recipe.rollout.group_size == 1 and recipe.judge and recipe.judge.scope == "group":
        raise InputError("judge.scope: a group of 1 cannot be ranked. Raise rollout.group_size.")
    if recipe.rollout.group_size == 1 and member.estimator.needs_groups:
        raise InputError(
            f"rollout.group_size: {recipe.advantage.estimator} compares a task's episodes, "
            "so a group of 1 has no advantage. Use 2 or more."
        )


def refuse_idle_keys(recipe: Recipe) -> None:
    if recipe.rollout.max_staleness and recipe.engine.kind == "embedded":
        raise InputError(
            "rollout.max_staleness needs engine.kind=vllm: the embedded engine samples from the "
            "trainer's own weights, so it cannot go on during an update."
        )
    if recipe.trainer.critic_lr is not None and not needs_critic(recipe):
        raise InputError(f"trainer.critic_lr: {recipe.advantage.estimator} has no critic.")


def objections_to(command: str, recipe: Recipe) -> Iterator[str]:
    if command == "sft" and recipe.run.sampled_tokens:
        yield "run.sampled_tokens cannot act: SFT samples nothing."
    if recipe.eval.api_key is not None and recipe.eval.url is None:
        yield "eval.api_key needs eval.url."
    sampling = (key for key in ("top_k", "top_p", "min_p") if recipe.eval.differs(key))
    if recipe.eval.temperature == 0 and (key := next(sampling, None)):
        yield f"eval.{key} cannot act at eval.temperature=0. Set eval.{key}=null."
    if recipe.eval.tasks == 0 and recipe.eval.every is not None:
        yield "eval.every cannot act with eval.tasks=0. Set eval.every=null."
    if recipe.trainer.schedule_steps and not recipe.trainer.has_schedule:
        yield "trainer.schedule_steps needs trainer.warmup or trainer.final_lr_ratio."
    for alone in recipe.members().values():
        yield from _objections_to_task_files(command, alone)
        if alone.env and (wrappers := getattr(env_spec(alone.env), "additional_wrappers", None)):
            yield (
                f"env.id: {alone.env.id} is registered with the wrapper {wrappers[0].name}, which "
                "would not be applied. Name a function that returns gymnasium.make of it."
            )
    if command == "train":
        yield from objections_to_training(recipe)


def objections_to_training(recipe: Recipe) -> Iterator[str]:
    loss, trainer, members = recipe.loss, recipe.trainer, recipe.members().values()
    if recipe.rollout.repetition_penalty != 1:
        yield (
            "rollout.repetition_penalty: the trainer cannot follow it, so the gradient would be "
            "biased. For evaluation alone, set eval.repetition_penalty."
        )
    if recipe.rollout.top_k == 1 or recipe.rollout.min_p == 1:
        yield "rollout.top_k, min_p: at 1 a group's episodes are all the same, and teach nothing."
    if all(r.rollout.max_turns == 1 for r in members) and any(r.advantage.gamma for r in members):
        yield "advantage.gamma cannot act with rollout.max_turns=1. Set advantage.gamma=null."
    if loss.differs("engine_high") and not (loss.engine_correction or recipe.engine.kind == "vllm"):
        yield "loss.engine_high cannot act: the embedded engine has no loss.engine_correction."
    if loss.kl and loss.kl_form == "k1" and loss.kl_in == "loss":
        yield "loss.kl_form: in the loss, k1 only adds noise. Use k2 or k3, or loss.kl_in=reward."
    has_reference = (loss.kl and trainer.lora is None) or recipe.held_models()
    if trainer.offload.reference and not has_reference:
        yield "trainer.offload.reference: there is a reference only with loss.kl and without LoRA."
    if recipe.rollout.branching and all(r.rollout.max_turns == 1 for r in members):
        yield "rollout.branching cannot act with rollout.max_turns=1. Set rollout.branching=null."
    for own in members:
        if own.advantage.estimator == "tree" and not recipe.rollout.branching:
            yield "advantage.estimator: tree needs rollout.branching. Without it, it is grpo."
        if own.advantage.estimator == "none" and not (
            own.distill or own.scorer or loss.is_users_own
        ):
            yield "advantage.estimator: with none, credit must come from distill or a scorer."
    tasks = recipe.rollout.tasks_per_step
    if trainer.passes == 1 and (trainer.mini_batch_tasks or tasks) >= tasks:
        for name in ("clip_low", "clip_high", "dual_clip", "ratio_guard"):
            if loss.differs(name) and getattr(loss, name) is not None:
                yield (
                    f"loss.{name} cannot act: with one optimizer step, the ratio is always 1. Set "
                    f"trainer.mini_batch_tasks below rollout.tasks_per_step ({tasks}), or unset it."
                )


def _objections_to_task_files(command: str, recipe: Recipe) -> Iterator[str]:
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
            yield (
                f"tasks.train is not set, so {env.id} would train on tasks unlike tasks.eval. "
                "Set it, or set tasks.eval=null and give that file to `agentrl eval` afterwards."
            )
