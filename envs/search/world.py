"""A person's apps, generated from a seed. Records are flat, and hold only text and integers."""

import datetime
from functools import lru_cache
from itertools import product
from random import Random
from typing import Any

Record = dict[str, Any]
World = dict[str, list[Record]]
"""Each app's records."""

FIRST_NAMES = (
    "Ada Bram Cleo Dev Edda Femi Gus Hana Ivo Juno Kofi Lena Milo Nia Omar Pia Quin Rosa Sven Tara "
    "Ugo Vera Wen Yara"
).split()
LAST_NAMES = (
    "Abara Berg Costa Diaz Engel Faro Gupta Holm Ito Jovic Khan Lund Moreau Novak Okoye Park Rossi "
    "Silva Tanaka Weiss"
).split()
CITIES = (
    "Accra Bergen Cork Delhi Essen Fez Ghent Hanoi Izmir Jaipur Kyoto Lima Malmo Nantes Oslo Porto "
    "Quito Riga Seoul Turin"
).split()
JOBS = (
    "baker chemist dentist editor farmer florist jeweller lawyer miner nurse painter pilot plumber "
    "sailor tailor teacher vet welder"
).split()
TOPICS = (
    "budget garden holiday insurance kitchen lease museum picnic podcast recital reunion roof "
    "seminar tax visa wedding workshop yoga"
).split()
_ADJECTIVES = (
    "annual autumn big draft early family final first joint late local monthly new private quick "
    "second shared spring summer urgent weekly winter"
).split()
_MAIL_KINDS = "invoice notes photos plan question reminder".split()
_EVENT_KINDS = "call dinner meeting review".split()
_ITEMS = (
    "atlas blender candle drill easel fan globe hammock kettle lamp mirror rug tent vase".split()
)
_YEAR_START = datetime.date(2024, 1, 1)


@lru_cache(maxsize=32)  # a group's episodes share a world, and only read it
def make_world(seed: bytes, people: int) -> World:
    """About 22 records for each person."""
    rng = Random(seed)
    days = [str(_YEAR_START + datetime.timedelta(day)) for day in range(min(366, people))]

    def day() -> str:
        """A few records a day at any size, so that joins on dates find something."""
        return rng.choice(days)

    def titles(kinds: list[str], count: int) -> list[str]:
        return [
            " ".join(words) for words in rng.sample([*product(_ADJECTIVES, TOPICS, kinds)], count)
        ]

    names = [" ".join(name) for name in rng.sample([*product(FIRST_NAMES, LAST_NAMES)], people)]
    addresses = [f"user{number}@example.com" for number in rng.sample(range(100, 1000), people)]
    contacts = [
        {"name": name, "city": rng.choice(CITIES), "job": rng.choice(JOBS)}
        | {"age": rng.randrange(18, 90), "email": address}
        for name, address in zip(names, addresses, strict=True)
    ]
    talkativeness = [rng.uniform(0.2, 1) ** 2 for _ in names]
    world: World = {
        "contacts": contacts,
        "chats": [
            {"from": name, "date": day(), "text": f"Any news on the {rng.choice(TOPICS)}?"}
            for name in rng.choices(names, talkativeness, k=10 * people)
        ],
        "mail": [
            {"from": rng.choice(addresses), "date": day(), "subject": subject}
            for subject in titles(_MAIL_KINDS, 4 * people)
        ],
        "calendar": [
            {"title": title, "date": day(), "with": ", ".join(rng.sample(names, rng.randint(2, 4)))}
            for title in titles(_EVENT_KINDS, 2 * people)
        ],
        "orders": [
            {"item": rng.choice(_ITEMS), "date": day(), "dollars": rng.randrange(5, 200)}
            for _ in range(3 * people)
        ],
        "rides": [
            {"to": rng.choice(contacts)["city"], "date": day(), "dollars": rng.randrange(8, 90)}
            for _ in range(2 * people)
        ],
    }
    return {
        app: [{"id": f"{app[:2]}{number}", **record} for number, record in enumerate(records)]
        for app, records in world.items()
    }
