"""Which names in a step's metrics are AgentRL's, and so not free for `Session.log`."""

import math
from collections.abc import Mapping

from agentrl.errors import InputError
from agentrl.store.saved_run import Metrics
from agentrl.textfiles import valid_unicode

_NAMES = frozenset(
    "step seconds reward success episodes failed turns reply_tokens replies_cut malformed_calls "
    "groups groups_played groups_with_signal staleness staleness_max loss grad_norm lr entropy "
    "ratio clip_fraction kl engine_weight logprob_gap logprob_gap_max".split()
)
_FAMILIES = frozenset(
    "time engine trainer critic scorer scores rewards endings env mix roles eval".split()
)


def users_numbers(numbers: Mapping[str, float]) -> Metrics:
    checked: Metrics = {}
    for name, value in numbers.items():
        if name in _NAMES or ("/" in name and name.partition("/")[0] in _FAMILIES):
            raise InputError(f"log: {name} is one of AgentRL's metrics. Choose another name.")
        try:
            checked[valid_unicode(name)] = float(value) if math.isfinite(value) else None
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"log: {name} must be one number, got {value!r:.60}.") from None
    return checked
