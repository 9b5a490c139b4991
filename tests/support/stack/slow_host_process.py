"""Runs the host process named by its argument, waiting longer for the store and for starts, and polling less.

In an emulated host moto takes seconds to answer, and time-outs meant for AWS would bury it in retries.
"""

import importlib
import runpy
import sys

from sandyard.store import connect

if __name__ == "__main__":
    usual = connect.client_config
    connect.client_config = lambda read_timeout, **others: usual(read_timeout=300, **others)
    if sys.argv[1] == "host":
        importlib.import_module("sandyard.host.agent").POLL_SECONDS = 2
        importlib.import_module("sandyard.host.drivers.firecracker.probe").PROBE_SECONDS = 300
    if sys.argv[1] == "gateway":
        importlib.import_module("sandyard.gateway.ready_waiter").MAX_WAIT_SECONDS = 280
    runpy.run_module(f"sandyard.{sys.argv[1]}", run_name="__main__")
