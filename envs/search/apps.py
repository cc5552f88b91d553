"""The tool through which a world is read, and what it has shown so far."""

import math
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from agentrl import ToolError, tool

from .world import Record, World

App = Literal["contacts", "chats", "mail", "calendar", "orders", "rides"]
PAGE_SIZE = 10


class Page(NamedTuple):
    records: list[Record]
    pages: int


class Apps:
    def __init__(self, world: World) -> None:
        self._world = world
        self.shown: dict[tuple[str, str, int], Page] = {}
        """By app, query and page number."""

    @tool
    def search(self, app: App, query: str = "", page: Annotated[int, Field(ge=1)] = 1) -> str:
        """List an app's records that contain the query, ten to a page."""
        wanted = query.strip().casefold()
        found = [
            record
            for record in self._world[app]
            if not wanted or any(wanted in str(value).casefold() for value in record.values())
        ]
        pages = max(1, math.ceil(len(found) / PAGE_SIZE))
        if page > pages:
            raise ToolError(f"The last page is {pages}.")
        records = found[(page - 1) * PAGE_SIZE : page * PAGE_SIZE]
        self.shown[app, query, page] = Page(records, pages)
        lines = ["; ".join(f"{name}: {value}" for name, value in r.items()) for r in records]
        return "\n".join([*lines, f"Page {page} of {pages}." if found else "Nothing found."])

    def shown_ids(self) -> set[str]:
        return {record["id"] for page in self.shown.values() for record in page.records}
