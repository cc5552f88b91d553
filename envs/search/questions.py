"""The kinds of question. Each is about one record, and is solved through a `Reader`."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from .readers import Omniscient, Reader
from .world import Record, World

_TIES = "If several tie, take the first name in the alphabet."


@dataclass(frozen=True)
class Kind:
    level: int
    about: tuple[str, str]
    """The app and the field that the question's subject comes from."""
    wording: str
    solve: Callable[[Reader, str], object]
    """Gives None where the question has no good answer in this world."""
    held_out: bool = False


@dataclass(frozen=True)
class Question:
    kind: Kind
    subject: str
    answer: str
    needed: frozenset[str]

    @property
    def text(self) -> str:
        return self.kind.wording.format(self.subject)


def ask(world: World, kind: Kind, rng: Random) -> Question | None:
    app, field = kind.about
    for record in rng.sample(world[app], len(world[app])):
        reader = Omniscient(world)
        if (answer := kind.solve(reader, record[field])) is not None:
            return Question(kind, record[field], str(answer), frozenset(reader.needed))
    return None


def _contact(reader: Reader, name: str) -> Record:
    return reader.find("contacts", "name", [name])[0]


def _event(reader: Reader, title: str) -> Record:
    return reader.find("calendar", "title", [title])[0]


def _guests(reader: Reader, title: str) -> list[str]:
    return str(_event(reader, title)["with"]).split(", ")


def _sender(reader: Reader, subject: str) -> Record:
    address = reader.find("mail", "subject", [subject])[0]["from"]
    return reader.find("contacts", "email", [address])[0]


def _dollars(reader: Reader, app: str, field: str, value: str) -> int | None:
    return sum(record["dollars"] for record in reader.find(app, field, [value])) or None


def _last_date(records: list[Record]) -> str | None:
    return max((record["date"] for record in records), default=None)


def _chattiest(reader: Reader, names: list[str]) -> str:
    counts = Counter(chat["from"] for chat in reader.find("chats", "from", names))
    return min(names, key=lambda name: (-counts[name], name))


def _oldest_guest(reader: Reader, title: str) -> str:
    guests = reader.find("contacts", "name", _guests(reader, title))
    return str(min(guests, key=lambda guest: (-guest["age"], guest["name"]))["name"])


def _rides_to_home_of(reader: Reader, name: str) -> int | None:
    return _dollars(reader, "rides", "to", _contact(reader, name)["city"])


def _orders_when_last_met(reader: Reader, subject: str) -> int | None:
    date = _last_date(reader.find("calendar", "with", [_sender(reader, subject)["name"]]))
    return None if date is None else _dollars(reader, "orders", "date", date)


def _rides_when_last_heard(reader: Reader, subject: str) -> int | None:
    date = _last_date(reader.find("chats", "from", [_sender(reader, subject)["name"]]))
    return None if date is None else _dollars(reader, "rides", "date", date)


_PERSON, _EVENT, _MAIL = ("contacts", "name"), ("calendar", "title"), ("mail", "subject")
KINDS = {
    "city": Kind(1, _PERSON, "Where does {} live?", lambda r, name: _contact(r, name)["city"]),
    "job": Kind(1, _PERSON, "What is the job of {}?", lambda r, name: _contact(r, name)["job"]),
    "age": Kind(1, _PERSON, "How old is {}?", lambda r, name: _contact(r, name)["age"]),
    "event_date": Kind(
        1,
        _EVENT,
        "On what date is the event '{}'? Write it as YYYY-MM-DD.",
        lambda r, title: _event(r, title)["date"],
        held_out=True,
    ),
    "chat_count": Kind(
        2,
        _PERSON,
        "How many chat messages has {} sent me?",
        lambda r, name: len(r.find("chats", "from", [name])) or None,
    ),
    "last_chat": Kind(
        2,
        _PERSON,
        "On what date did {} last send me a chat message? Write it as YYYY-MM-DD.",
        lambda r, name: _last_date(r.find("chats", "from", [name])),
    ),
    "sender_city": Kind(
        2, _MAIL, "Where does the sender of the mail '{}' live?", lambda r, s: _sender(r, s)["city"]
    ),
    "event_day_orders": Kind(
        2,
        _EVENT,
        "How many dollars did my orders cost on the day of the event '{}'?",
        lambda r, title: _dollars(r, "orders", "date", _event(r, title)["date"]),
        held_out=True,
    ),
    "oldest_guest": Kind(
        3, _EVENT, f"Who is the oldest person at the event '{{}}'? {_TIES}", _oldest_guest
    ),
    "chattiest_neighbour": Kind(
        3,
        ("contacts", "city"),
        f"Which of my contacts in {{}} has sent me the most chat messages? {_TIES}",
        lambda r, city: _chattiest(r, [c["name"] for c in r.find("contacts", "city", [city])]),
    ),
    "rides_to_sender": Kind(
        3,
        _MAIL,
        "How many dollars have I paid for rides to the city of the sender of the mail '{}'?",
        lambda r, subject: _dollars(r, "rides", "to", _sender(r, subject)["city"]),
        held_out=True,
    ),
    "orders_when_last_met": Kind(
        4,
        _MAIL,
        "How many dollars did my orders cost on the day of my last event with the sender of the "
        "mail '{}'?",
        _orders_when_last_met,
    ),
    "rides_to_chattiest_guest": Kind(
        4,
        _EVENT,
        f"Take the person at the event '{{}}' who has sent me the most chat messages. {_TIES} "
        "How many dollars have I paid for rides to their city?",
        lambda r, title: _rides_to_home_of(r, _chattiest(r, _guests(r, title))),
    ),
    "rides_when_last_heard": Kind(
        4,
        _MAIL,
        "How many dollars did my rides cost on the day of the last chat message from the sender "
        "of the mail '{}'?",
        _rides_when_last_heard,
        held_out=True,
    ),
}
