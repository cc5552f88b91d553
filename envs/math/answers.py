"""Finding the final answer that a reply marks."""

import re

from .wording import qualifiers

_BOX = "\\boxed{"
_OTHER_BOX = re.compile(r"\\(?:fbox|boxed)\s*\{")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_BETWEEN_BOXES = re.compile(r"(?:[\s$,;]|\\[()\[\]]|\\quad|\\text\{|\}|\band\b|\bor\b){0,40}")
_LABEL = re.compile(r"\banswer[ *]{0,4}:", re.IGNORECASE)
_PHRASE = re.compile(r"\banswer is\b:?", re.IGNORECASE)
# Anywhere else, these are a Markdown heading and a list item.
_LAST_LINE_LABEL = re.compile(r"(?:####|A:)(.*)")
_PROSE = re.compile(r"(?!hundred|thousand|[mb]illion|trillion)[A-Za-z]{2,}[.,!]?")
_MAX_BOXES = 32


def marked_answer(reply: str) -> str | None:
    """The last box or labelled line, or else what follows "answer is". None if there is neither."""
    reply = _TAGGED.sub(_boxed, _OTHER_BOX.sub(lambda _: _BOX, reply))
    box_at, labels = reply.rfind(_BOX), [*_LABEL.finditer(reply)]
    if (last := _LAST_LINE_LABEL.match(reply.rstrip().rpartition("\n")[2])) and _BOX not in last[1]:
        return _without_prose(last[1])
    if labels and labels[-1].start() > box_at:
        return _without_prose(_next_sentence(reply[labels[-1].end() :]))
    if box_at >= 0:
        return _last_boxes(reply)
    if phrases := [*_PHRASE.finditer(reply)]:
        return _without_prose(_next_sentence(reply[phrases[-1].end() :]))
    return None


def _boxed(tagged: re.Match[str]) -> str:
    if not (content := tagged[1].strip()):
        return ""
    return f"{_BOX}{marked_answer(content) or _without_prose(content)}}}"


def _next_sentence(text: str) -> str:
    text = text.lstrip("* \t\n")
    if display := re.match(r"\\\[.*?\\\]|\$\$.*?\$\$", text, re.DOTALL):
        return display[0].replace("\n", " ")
    return re.split(r"\n|\. (?=[A-Z])", text, maxsplit=1)[0]


def _without_prose(line: str) -> str:
    """18 from "about 18 eggs". All between stays, so that "17 or 18" is not 18."""
    words = line.lstrip("* \t").rstrip("*. \t").split()
    math = [place for place, word in enumerate(words) if not _PROSE.fullmatch(word)]
    if math and not qualifiers(line):
        words = words[math[0] : math[-1] + 1]
    return " ".join(words).lstrip("*").rstrip("*., ")


def _last_boxes(reply: str) -> str:
    """Boxes in a row are one answer, a list. An earlier box that stands apart was withdrawn."""
    contents: list[str] = []
    for part in reversed(reply.split(_BOX)[1:][-_MAX_BOXES:]):
        content, after = _up_to_closing_brace(part)
        if contents and not _BETWEEN_BOXES.fullmatch(after):
            break
        contents.insert(0, content)
    return ", ".join(dict.fromkeys(contents))


def _up_to_closing_brace(text: str) -> tuple[str, str]:
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[: brace.start()], text[brace.end() :]
    return "", text  # cut off, so it is no answer
