"""A token file while it is written, with a note from which an interrupted one goes on."""

import contextlib
import hashlib
import json
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from nanodlm import files
from nanodlm.cli import say

NOTE_EVERY = 30  # seconds


@dataclass
class Bookmark:
    """A place in a hub's stream, so that what came before is not downloaded again."""

    place: Any = None  # where the stream is to start
    tell: Callable[[], Any] = type(None)  # where it has got to; the stream sets this


class Draft:
    def __init__(self, file: BinaryIO, note: Path, last_ends: int, bookmark: Bookmark) -> None:
        self.file, self.note, self.bookmark, self.noted = file, note, bookmark, time.monotonic()
        self.documents, self.count, self.digest = 0, 0, hashlib.sha256()
        self.ends = deque[int](maxlen=last_ends)
        with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
            earlier = json.loads(note.read_bytes())
            file.truncate(2 * earlier["count"])
            file.seek(0)
            digest = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
            if digest.hexdigest() == earlier["digest"]:
                self.documents, bookmark.place = earlier["documents"], earlier["place"]
                self.ends += earlier["ends"]
                self.count, self.digest = earlier["count"], digest
                say(f"going on from the {self.count:,} tokens that an earlier start prepared")
        file.truncate(2 * self.count)

    def remaining(self, documents: Iterable[Any], limit: int) -> Iterator[Any]:
        skip = 0 if self.bookmark.place else self.documents
        for document in islice(documents, skip, skip + limit - self.documents if limit else None):
            self.documents += 1
            yield document

    def write(self, block: bytes, ends_document: bool) -> None:
        self.file.write(block)
        self.digest.update(block)
        self.count += len(block) // 2
        if ends_document:
            self.ends.append(self.count)

    def take_note(self) -> None:
        """Call it only when every document read so far has been written whole."""
        if time.monotonic() - self.noted >= NOTE_EVERY:
            self.file.flush()
            os.fsync(self.file.fileno())
            note = {"documents": self.documents, "count": self.count, "ends": list(self.ends)}
            note |= {"digest": self.digest.hexdigest(), "place": self.bookmark.tell()}
            files.write_text(self.note, json.dumps(note))
            self.noted = time.monotonic()
