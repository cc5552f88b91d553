"""Reading a score or a ranking in what a judge wrote."""

import math
import re

from agentrl.engines.endpoint import EndpointError

_RANKING = re.compile(r"^[ *_#`]*(?:final )?ranking[ *_`]*:(.*)$", re.IGNORECASE | re.MULTILINE)
_SCORE = re.compile(
    r"(?<![a-z])(?:(?P<label>score)|rating|grade|verdict|(?:give|rate) it)(?![a-z])"
    r"(?P<link>(?:[\s*_`\"':=$\[]|[-\u2013\u2014] |\b(?:is|of|it|a|should|be)\b){0,40})"
    r"(?:(?P<number>-?\d*[.,]?\d+|zero)(?: ?(?:/|out of) ?(?P<scale>[1-9]\d*(?:\.\d+)?))?)?",
    re.IGNORECASE,
)
# What stands before the judge's own score in its sentence. Any other may be the reply's claim.
_OWN_LEAD = re.compile(
    r"(?:(?:\A|\n|[.!?]\s)[^\w>\n\"'`]*(?:\w+[,:* _]+)?(?:(?:my|the) )?(?:final |overall )?"
    r"|\bI (?:would )?(?:give|assign|rate) [\w ]*)\**\Z",
    re.IGNORECASE,
)
_AFTER_A_SCORE = re.compile(r"[*_`\"'$\]]*(?:[.,;}]?(?:\s|\Z)|[,}]\"|\()")
_LIST_ITEM = re.compile(r"[.)] +\S")


class VerdictError(EndpointError):
    """The judge answered, but with no verdict that can be used."""


def score_in(verdict: str) -> float:
    """The lowest that it states. One that may be a quotation can lower a score, but give none."""
    stated, readable = [], []
    for found in _SCORE.finditer(verdict):
        number, after = found["number"], verdict[found.end() : found.end() + 20]
        if "\n" in found["link"] and _LIST_ITEM.match(after):
            number = None
        scale, score = float(found["scale"] or 1), math.inf
        if number:
            score = float(number.lower().replace("zero", "0").replace(",", ".")) / scale
            stated.append(max(score, 0.0))
        # 1/10 and 0,8 are refused, since the judge has not followed its prompt.
        is_plain = scale == 1 and "," not in str(number) and _AFTER_A_SCORE.match(after)
        is_readable = bool(is_plain) and 0 <= score <= 1
        lead = _OWN_LEAD.search(verdict, max(0, found.start() - 60), found.start())
        is_own = found["label"] and (lead or found["link"].startswith('":'))  # as in JSON
        if is_own and (is_readable or ":" in found["link"]):
            readable.append(is_readable)
    # Nothing is below 0, so it needs no more proof. An error would let the reply escape training.
    if 0 not in stated and not (readable and all(readable)):
        raise VerdictError(f"no score from 0 to 1 in {verdict[-200:]!r}")
    return min(stated)


def ranking_in(verdict: str, count: int) -> list[int]:
    """Each attempt's rank, where 0 is the best. Of two rankings, one may be a reply's own claim."""
    lines = {re.sub(r"(?i)attempt|[\s*_`#.]", "", line) for line in _RANKING.findall(verdict)}
    tiers = [tier.split("=") for line in lines for tier in line.split(">")]
    ranks = {name: rank for rank, tier in enumerate(tiers) for name in tier}
    names = [str(number + 1) for number in range(count)]
    if ranks.keys() != set(names) or sum(map(len, tiers)) != count or len(lines) != 1:
        raise VerdictError(f"no single ranking of 1 to {count} in {verdict[-200:]!r}")
    return [ranks[name] for name in names]
