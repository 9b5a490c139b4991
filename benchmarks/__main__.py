"""Run the benchmarks for `make bench [ONLY=name]`. The figures are printed, and kept in build/bench.json."""

import importlib
import json
import sys
import traceback
from pathlib import Path

NAMES = (
    "create",
    "daytona",
    "commands",
    "neighbours",
    "density",
    "checkpoints",
    "egress",
    "snapshots",
    "on_demand",
    "changes",
    "images",
    "templates",
    "interpreter",
    "console",
    "restore",
    "runs",
    "scale",
    "build_queue",
    "working_day",
)
RESULTS = Path("build/bench.json")


def main(chosen: list[str]) -> int:
    if unknown := sorted(set(chosen) - {*NAMES, "address"}):
        sys.exit(f"There is no benchmark {unknown[0]!r}; there are: {', '.join(NAMES)}")
    figures = json.loads(RESULTS.read_text()) if chosen and RESULTS.exists() else {}
    failed = []
    for name in chosen or NAMES:
        print(f"\n==> {name}", flush=True)
        try:
            figures[name] = importlib.import_module(f"benchmarks.{name}").run()
        except (Exception, SystemExit):
            traceback.print_exc()
            figures.pop(name, None)
            failed.append(name)
        RESULTS.parent.mkdir(exist_ok=True)
        RESULTS.write_text(json.dumps(figures, indent=2))
    if failed:
        print(f"\nThese did not run to the end: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
