"""The entry point of the egress process, `python -m sandyard.egress`."""

import logging
import resource
import sys

import uvloop

from sandyard.egress.limits import Limits
from sandyard.egress.service import run
from sandyard.egress.tls.authority import Authority
from sandyard.egress.tls.stack_root import stack_root
from sandyard.egress.worker_sockets import bind_workers
from sandyard.spec.runtime.host import load_host
from sandyard.store.connect import Store, session_with_credentials
from sandyard.store.secrets import Secrets
from sandyard.workers import fork_workers, worker_count


def main(limits: Limits) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("asyncio").setLevel(logging.ERROR)  # its warnings are about peers that hang up
    # Python reports a server name that is not ASCII this way, and a guest could fill the log with those.
    sys.unraisablehook = lambda problem: logging.debug("ignored %s", problem.exc_type.__name__)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump would hold keys

    config, machine = load_host()
    # Bind before writing the CA certificate: workspaces start once that exists, and their packets then queue.
    sockets = bind_workers(worker_count())
    authority = Authority(
        machine.proxy_ca_file, lambda: stack_root(Store.connect(config.table, config.bucket, config.region))
    )
    # Each worker keeps the others' sockets open too. Closing one would change which worker gets an address.
    worker = fork_workers(len(sockets))
    session = session_with_credentials(config.region)
    store = Store(session, config.table, config.bucket)
    uvloop.run(run(machine, store, Secrets(session), limits, sockets[worker], authority))


if __name__ == "__main__":
    main(Limits())
