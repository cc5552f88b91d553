"""An exported model's folder, with a list of its files, so that a user's own are never lost."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from agentrl.digests import file_digests
from agentrl.errors import InputError
from agentrl.store import atomic

_LIST = ".agentrl.json"
# In a folder from before there were lists.
_USUAL = re.compile(r"model(-\d{5})?\.safetensors(\.index\.json)?")


@contextmanager
def exported_folder(target: Path) -> Iterator[tuple[Path, dict[str, str]]]:
    """Yields where to write, and a place for the hashes of files that need not be read again.

    What others have added to an earlier `target` stays.
    """
    refuse_edited(target)
    own = _listed(target)

    def is_own(name: str) -> bool:
        return name in own if own else bool(_USUAL.fullmatch(name))

    with atomic.replacing(target, is_own) as new:
        new.mkdir()
        hashes = dict[str, str]()
        yield new.resolve(), hashes  # a rank may be in another working directory
        hashes |= file_digests(file for file in new.iterdir() if file.name not in hashes)
        (new / _LIST).write_text(json.dumps(hashes, indent=2, sort_keys=True))


def refuse_edited(folder: Path) -> None:
    listed = _listed(folder)
    found = file_digests(folder / name for name in listed if (folder / name).is_file())
    if edited := [name for name in found if found[name] != listed[name]]:
        raise InputError(
            f"{folder / edited[0]} has changed since the run wrote it, and the run would replace "
            "it. Move it away, or delete it."
        )


def _listed(folder: Path) -> dict[str, str]:
    if folder.is_symlink():  # only the link is replaced
        return {}
    try:
        return dict(json.loads((folder / _LIST).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
