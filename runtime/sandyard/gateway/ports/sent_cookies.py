"""Remembers the Set-Cookie headers of the redirects that browsers have yet to follow."""

import sqlite3
import time
from pathlib import Path

FOLLOW_SECONDS = 10  # how long a browser may take to follow a redirect
MAX_REMEMBERED = 200_000  # headers, of all redirects

_SCHEMA = """
    PRAGMA synchronous = OFF;
    CREATE TABLE IF NOT EXISTS sent (request INTEGER, header INTEGER, at REAL);
    CREATE INDEX IF NOT EXISTS by_request ON sent (request);
"""


class SentCookies:
    """The hashes of the headers that each request was redirected with.

    They are kept in a file, because the browser's next request may reach another of the gateway's workers. Workers are
    forks of one process, so their hashes agree.
    """

    def __init__(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        self._database = sqlite3.connect(file)
        self._database.executescript(_SCHEMA)

    def take(self, request: int) -> set[int]:
        """Return a request's headers, and forget them."""
        with self._database:
            rows = self._database.execute("DELETE FROM sent WHERE request = ? RETURNING header, at", [request])
            return {header for header, at in rows if time.monotonic() - at < FOLLOW_SECONDS}

    def put(self, request: int, headers: set[int]) -> None:
        """Remember a request's headers, and forget the oldest of all if there are too many."""
        now = time.monotonic()
        with self._database:
            self._database.executemany("INSERT INTO sent VALUES (?, ?, ?)", [(request, each, now) for each in headers])
            self._database.execute("DELETE FROM sent WHERE rowid <= last_insert_rowid() - ?", [MAX_REMEMBERED])
