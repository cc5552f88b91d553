"""Which episodes `check-env` plays, and which checks look at them."""

from collections.abc import Collection
from itertools import groupby, pairwise

from agentrl.authoring.check_env import checks
from agentrl.authoring.check_env.exploits import find_exploit
from agentrl.authoring.check_env.findings import Check, Finding, Report
from agentrl.authoring.check_env.snapshots import bad_snapshot
from agentrl.authoring.env_setup import EnvSetup
from agentrl.authoring.made_up_actions import odd_actions
from agentrl.authoring.stalls import StallWatch
from agentrl.authoring.traces import Trace, Tracer
from agentrl.episode import Ending

_TASKS, _GUESSERS = 4, 4
_STALL_SECONDS = 0.1
# How a missing teacher shows, even from another Python.
_NO_TEACHER = ("raised NotImplementedError", "has no attribute 'demonstrate'", "named 'numpy'")

_MEND_FIRST = "mend the failure first"
_KEEP_STATE_ON_SELF = (
    "Keep an episode's state on `self`, set in __init__ or reset, and draw from self.np_random. "
    "Class attributes, globals, files and the global `random` are shared by all episodes in play."
)
_USE_THE_SEED = (
    "Call super().reset(seed=seed) first, and draw only from self.np_random. Keep the time and "
    "random ids out of observations. A group's episodes must face the same task."
)
_USE_THE_TASK = (
    "Draw random numbers from the task, and keep the time and random ids out of the messages. "
    "A group's episodes must face the same task."
)
_LET_GO = (
    "Make it async and await the slow part, or cache what every instance loads. Or set "
    "env.runs_in=thread if it waits, and env.runs_in=process if it computes."
)


class _GivenUpError(Exception):
    """What is left cannot be checked until the failures so far are mended."""


class Checker:
    def __init__(self, setup: EnvSetup, tokenizer: str | None, ignored: Collection[str]) -> None:
        self._report = Report(setup.name, ignored=ignored)
        self._watch = StallWatch()
        self._setup, self._tracer = setup, Tracer(setup, self._watch)
        self._unchecked = set(Check)
        self._tokens = None
        if setup.is_function:
            self._skip("a function does not branch", Check.SNAPSHOTS)
            self._skip("a function makes its own prompts", Check.BUDGET, Check.ROWS)
        elif tokenizer is None:
            self._skip("it needs --tokenizer", Check.BUDGET, Check.ROWS)
        else:
            # transformers is slow to import.
            from agentrl.authoring.check_env.token_checks import TokenChecks

            self._tokens = TokenChecks(tokenizer, setup.recipe)

    async def run(self) -> Report:
        try:
            with self._watch:
                traces = await self._first_traces()
                silent, *_ = await self._try_odd_actions(traces[0])
                if self._report.failed:  # the episodes that survived are no fair sample
                    self._skip(_MEND_FIRST, Check.ENDINGS, Check.SIGNAL, Check.EXPLOITS)
                else:
                    whole = [trace for trace in (*traces, silent) if trace.error is None]
                    self._settle(Check.ENDINGS, checks.no_ending(whole, self._max_turns))
                    self._settle(Check.SIGNAL, checks.no_signal(whole))
                    for _, of_task in groupby(traces, lambda trace: trace.task.number):
                        self._settle(Check.EXPLOITS, await find_exploit(self._tracer, [*of_task]))
                await self._replay(traces)
            await self._check_messages(traces)
        except _GivenUpError:
            self._skip(_MEND_FIRST, *self._unchecked)
            if not self._report.failed:  # what keeps the others from running cannot be ignored
                self._report.findings += self._report.overlooked
        return self._report

    @property
    def _max_turns(self) -> int:
        return self._setup.recipe.rollout.max_turns

    async def _first_traces(self) -> list[Trace]:
        """The traces that did not fail."""
        traces, may_have_teacher = [], True
        for task in self._setup.tasks.peek(_TASKS):
            for attempt in range(_GUESSERS):
                traces.append(self._noted(await self._tracer.guess(task, attempt)))
            if may_have_teacher:
                taught = await self._tracer.follow_teacher(task)
                if may_have_teacher := self._teacher_answered(taught):
                    traces.append(self._noted(taught))
        if not (traces := [trace for trace in traces if trace.error is None]):
            raise _GivenUpError
        return traces

    def _teacher_answered(self, trace: Trace) -> bool:
        error = str(trace.error)
        if not error.startswith(f"{self._setup.env.id}.demonstrate"):
            return True
        if not any(sign in error for sign in _NO_TEACHER):
            fix = "Mend the teacher before `agentrl sft`. Training by RL does not call it."
            self._report.add(Finding(Check.CONTRACT, error, fix, fails=False))
        return False

    async def _try_odd_actions(self, usual: Trace) -> list[Trace]:
        traces = []
        for number, action in enumerate(odd_actions(usual.seen[0])):
            # The first, which is empty, is kept up to the end: it is the worst play there is.
            actions = [action, usual.actions[0], action] if number else [action] * self._max_turns
            traces.append(
                self._noted(await self._tracer.follow(usual.task, actions, judged=not number))
            )
        self._unchecked -= {Check.CONTRACT, Check.FINITE, Check.ACTIONS}
        return traces

    async def _replay(self, traces: list[Trace]) -> None:
        if any(seen.info.get("overlapped") for trace in traces for seen in trace.seen):
            self._skip("its calls overlap, and so have no order", Check.SEEDING, Check.ISOLATION)
            return
        shared, changed = checks.shared_values(self._setup), None
        for trace in traces:
            (again,) = await self._tracer.replay_together(trace)
            changed = changed or checks.difference(trace, again)
            await self._check_stalls(trace, again)
        self._unchecked.discard(Check.BLOCKING)
        if changed is None:
            self._settle(Check.SEEDING, None)
            await self._check_isolation(traces)
            for trace in [] if self._setup.is_function else traces:
                self._settle(Check.SNAPSHOTS, await bad_snapshot(self._setup, trace))
            return
        self._skip("it needs episodes that repeat", Check.SNAPSHOTS)
        problem = f"With the same seed and actions, {changed}."
        now = checks.shared_values(self._setup)
        if moved := [name for name in now if now[name] != shared.get(name)]:
            problem += f" Episodes leave changes in {', '.join(moved)}."
            self._settle(Check.ISOLATION, Finding(Check.ISOLATION, problem, _KEEP_STATE_ON_SELF))
            self._skip("mend isolation first", Check.SEEDING)
        else:
            fix = _USE_THE_TASK if self._setup.is_function else _USE_THE_SEED
            self._settle(Check.SEEDING, Finding(Check.SEEDING, problem, fix))
            self._skip("it needs episodes that repeat", Check.ISOLATION)

    async def _check_stalls(self, trace: Trace, again: Trace) -> None:
        """A call counts as slow only three times out of three: a busy machine stalls at random."""
        stalls = list(map(min, trace.stalls, again.stalls))
        known = any(finding.check is Check.BLOCKING for finding in self._report.findings)
        if known or self._setup.env.runs_in != "loop" or max(stalls, default=0) < _STALL_SECONDS:
            return
        (third,) = await self._tracer.replay_together(trace)
        stalls = list(map(min, stalls, third.stalls))
        if (longest := max(stalls, default=0)) >= _STALL_SECONDS:
            call = "step" if stalls.index(longest) else "__init__ or reset"
            problem = f"{call} holds up the event loop for {longest:.2f} s, and so every episode."
            self._report.add(Finding(Check.BLOCKING, problem, _LET_GO))

    async def _check_isolation(self, traces: list[Trace]) -> None:
        env = self._setup.env
        if env.runs_in in ("process", "ray") and env.workers == 1:
            self._skip("one worker plays one episode at a time", Check.ISOLATION)
            return
        if self._setup.recipe.rollout.concurrency == 1:
            self._skip("the recipe plays one episode at a time", Check.ISOLATION)
            return
        self._settle(Check.ISOLATION, None)
        one_for_each_task = {trace.task.number: trace for trace in traces}.values()
        for pair in [*pairwise(one_for_each_task), *pairwise(traces[:3])]:
            for trace, again in zip(pair, await self._tracer.replay_together(*pair), strict=True):
                if changed := checks.difference(trace, again):
                    problem = f"Played alone and then beside another instance, {changed}."
                    self._report.add(Finding(Check.ISOLATION, problem, _KEEP_STATE_ON_SELF))

    async def _check_messages(self, traces: list[Trace]) -> None:
        setup = self._setup.suited_to(traces[0].seen[0])
        for trace in traces:
            if finding := await checks.agent_failure(setup, trace):
                self._settle(Check.AGENT, finding)
                raise _GivenUpError
        if self._tokens is not None:
            # The teacher's first, since what they show is certain.
            for trace in sorted(traces, key=lambda trace: not trace.by_teacher):
                for finding in await self._tokens.findings(setup, trace):
                    self._report.add(finding)

    def _noted(self, trace: Trace) -> Trace:
        self._report.add(checks.failure(trace))
        has_no_judge = trace.error is not None and trace.error.ending is Ending.JUDGE_ERROR
        if checks.timed_out(trace) or has_no_judge:  # each further try could take as long
            raise _GivenUpError
        return trace

    def _settle(self, check: Check, finding: Finding | None) -> None:
        self._unchecked.discard(check)
        self._report.add(finding)

    def _skip(self, reason: str, *checks: Check) -> None:
        self._unchecked -= set(checks)
        self._report.skipped |= dict.fromkeys(checks, reason)
