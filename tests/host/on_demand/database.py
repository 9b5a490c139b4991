"""Runs in a workspace. `run` holds known memory and commits rows without end, and `check` reports on both."""

import hashlib
import os
import signal
import sqlite3
import sys
import time
from pathlib import Path

DATABASE, PID, REPORT = "/var/tmp/rows.db", Path("/dev/shm/pid"), Path("/dev/shm/report")


def row(number):
    return hashlib.sha256(b"%d" % number).digest() * 200


def run(mebibytes):
    held = bytearray(mebibytes * 2**20)
    for at in range(0, len(held), 4096):
        held[at : at + 4096] = (b"held by a process, at %010d" % at) * 128
    asked = []
    signal.signal(signal.SIGUSR1, lambda *_: asked.append(True))
    database = sqlite3.connect(DATABASE, timeout=300, isolation_level=None)
    database.executescript("PRAGMA journal_mode=WAL; CREATE TABLE IF NOT EXISTS rows (n INTEGER PRIMARY KEY, data)")
    number = database.execute("SELECT count(*) FROM rows").fetchone()[0]
    PID.write_text(str(os.getpid()))
    while True:
        database.execute("INSERT INTO rows VALUES (?, ?)", (number, row(number)))
        number += 1
        if asked:
            asked.clear()
            REPORT.with_suffix(".new").write_text(hashlib.sha256(held).hexdigest())
            REPORT.with_suffix(".new").rename(REPORT)
        time.sleep(0.01)


def check():
    """Print the number of committed rows, which are all verified, and the hash of the held memory if there is any."""
    database = sqlite3.connect(DATABASE, timeout=300)
    assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    rows = database.execute("SELECT * FROM rows ORDER BY n").fetchall()
    assert rows == [(number, row(number)) for number in range(len(rows))]
    if PID.exists():
        REPORT.unlink(missing_ok=True)
        os.kill(int(PID.read_text()), signal.SIGUSR1)
        while not REPORT.exists():
            time.sleep(0.05)
    print(len(rows), REPORT.read_text() if PID.exists() else "none")


if __name__ == "__main__":
    run(int(sys.argv[2])) if sys.argv[1] == "run" else check()
