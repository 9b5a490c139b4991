"""Runs a fetcher's worker process."""

import sys

from sandyard.host.snapshot_cache.fetcher import main

if __name__ == "__main__":
    main(*sys.argv[1:])
