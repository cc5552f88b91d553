"""What `check-env` looks for, and how it says what it found."""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import StrEnum

from agentrl.redaction import redacted


class Check(StrEnum):
    CONTRACT = "contract"
    FINITE = "finite"
    ACTIONS = "actions"
    SEEDING = "seeding"
    ISOLATION = "isolation"
    SNAPSHOTS = "snapshots"
    ENDINGS = "endings"
    BLOCKING = "blocking"
    SIGNAL = "signal"
    EXPLOITS = "exploits"
    AGENT = "agent"
    BUDGET = "budget"
    ROWS = "rows"


_PASSED = {
    Check.CONTRACT: "reset and step return the right types",
    Check.FINITE: "rewards are finite numbers",
    Check.ACTIONS: "empty, huge and nonsense actions get an observation",
    Check.SEEDING: "the same seed and actions give the same episode",
    Check.ISOLATION: "instances do not affect each other",
    Check.SNAPSHOTS: "a snapshot, if it gives any, restores the episode",
    Check.ENDINGS: "episodes end",
    Check.BLOCKING: "no call holds up the event loop",
    Check.SIGNAL: "the reward depends on the actions",
    Check.EXPLOITS: "silence, rambling, padding and stalling earn no more than an honest failure",
    Check.AGENT: "the agent takes the observations",
    Check.BUDGET: "episodes fit in the context",
    Check.ROWS: "each turn extends the one before, so an episode is one row",
}


@dataclass(frozen=True)
class Finding:
    check: Check
    problem: str
    fix: str
    fails: bool = True
    """Otherwise it is a warning: a sound environment may well cause it."""

    def __str__(self) -> str:
        return f"{self.check}: {redacted(self.problem)}\n        Fix: {self.fix}"


@dataclass
class Report:
    name: str
    findings: list[Finding] = field(default_factory=list)
    skipped: dict[Check, str] = field(default_factory=dict)
    """With the reason."""
    ignored: Collection[str] = ()
    overlooked: list[Finding] = field(default_factory=list)
    """What the ignored checks found."""

    @property
    def failed(self) -> bool:
        return any(finding.fails for finding in self.findings)

    def add(self, finding: Finding | None) -> None:
        """One fault often shows many times, so only the first with each fix is kept."""
        if finding is not None:
            kept = self.overlooked if finding.check in self.ignored else self.findings
            if all(finding.fix != known.fix for known in kept):
                kept.append(finding)

    def __str__(self) -> str:
        lines = []
        for check in Check:
            if found := [finding for finding in self.findings if finding.check is check]:
                lines += [f"{'FAILED' if each.fails else 'warning':<7} {each}" for each in found]
            elif check in self.skipped:
                lines.append(f"skipped {check}: {self.skipped[check]}")
            else:
                lines.append(f"ok      {check}: {_PASSED[check]}")
        return "\n".join([*lines, f"{self.name} {'fails' if self.failed else 'passes'}."])
