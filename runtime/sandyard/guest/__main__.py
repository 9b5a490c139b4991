"""The guest's entry point. As process 1 it runs init, which starts the agent. Otherwise it runs the agent alone.

It does without argparse, whose memory every workspace would pay for.
"""

import os
import resource
import signal
import socket
import sys

from sandyard.guest.agent import Agent
from sandyard.guest.init import Init
from sandyard.guest.shared_state import SharedState
from sandyard.guest.switch_root import wait_for_root

_OPEN_FILES = 8192


def main() -> None:
    match sys.argv[1:]:
        case ["--listen-fd", number] | ["--listen-fd", number, "--wait-for-root"] if number.isdecimal():
            listener = socket.socket(fileno=int(number))
            listener.set_inheritable(False)
            listener.setblocking(True)
        case ["--vsock", port] if port.isdecimal():
            listener = socket.socket(socket.AF_VSOCK)
            listener.bind((socket.VMADDR_CID_ANY, int(port)))
        case _:
            sys.exit("usage: python -m sandyard.guest (--listen-fd N [--wait-for-root] | --vsock PORT)")
    listener.listen(1024)
    _set_what_commands_inherit()
    if "--wait-for-root" in sys.argv:
        wait_for_root(listener)
    if os.getpid() == 1:
        Init(listener).run()
    Agent(SharedState()).serve(listener)


def _set_what_commands_inherit() -> None:
    os.umask(0o022)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)


if __name__ == "__main__":
    main()
