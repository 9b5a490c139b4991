"""One platform's table and bucket."""

from functools import cache

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from sandyard.store.api_keys import ApiKeys
from sandyard.store.build_logs import BuildLogs
from sandyard.store.builds import Builds
from sandyard.store.checkpoints import Checkpoints
from sandyard.store.doorbells import Doorbells
from sandyard.store.host_records import Hosts
from sandyard.store.launches import Launches
from sandyard.store.leases import Leases
from sandyard.store.metrics import Metrics
from sandyard.store.pauses import Pauses
from sandyard.store.quotas import Quotas
from sandyard.store.rates import Rates
from sandyard.store.releases import Releases
from sandyard.store.requests import Requests
from sandyard.store.settings import SettingsSource, SettingsUnavailableError
from sandyard.store.table import StoreBusyError, Table
from sandyard.store.teams import Teams
from sandyard.store.ticks import Ticks
from sandyard.store.usage import Usage
from sandyard.store.workspace_records import Workspaces

# What any call may raise while AWS is out of reach or throttling.
STORE_ERRORS = (BotoCoreError, ClientError, SettingsUnavailableError, StoreBusyError)


def client_config(read_timeout: float, attempts: int = 4) -> Config:
    """botocore waits a minute by default, which is longer than any caller here does."""
    return Config(
        connect_timeout=2,
        read_timeout=read_timeout,
        retries={"mode": "standard", "total_max_attempts": attempts},
        max_pool_connections=32,
        tcp_keepalive=True,
    )


def session_with_credentials(region: str | None) -> boto3.Session:
    """Raises if there are none just now, because a client that is made without credentials never looks again."""
    session = boto3.Session(region_name=region)
    if session.get_credentials() is None:
        raise NoCredentialsError
    return session


class Store:
    """Blocking, and safe to share between threads."""

    def __init__(self, session: boto3.Session, table: str, bucket: str) -> None:
        self.name = table
        self.bucket = bucket
        self.s3 = session.client("s3", config=client_config(read_timeout=10))
        # Heartbeats and creates wait behind this read, and the last settings will do.
        self.settings = SettingsSource(session.client("s3", config=client_config(read_timeout=2, attempts=2)), bucket)

        # `Table` builds every request, and checking each against the model is a good part of a create's time.
        unchecked = client_config(read_timeout=2).merge(Config(parameter_validation=False))
        records = Table(session.client("dynamodb", config=unchecked), table)
        self.workspaces = Workspaces(records)
        self.pauses = Pauses(self.workspaces)
        self.checkpoints = Checkpoints(records)
        self.quotas = Quotas(records, self.workspaces)
        self.requests = Requests(records)
        self.rates = Rates(records)
        self.teams = Teams(records)
        self.metrics = Metrics(records)
        self.usage = Usage(records)
        self.builds = Builds(records)
        self.build_logs = BuildLogs(self)
        self.releases = Releases(records)
        self.hosts = Hosts(records)
        self.launches = Launches(records)
        self.doorbells = Doorbells(records)
        self.leases = Leases(records)
        self.api_keys = ApiKeys(records)
        self.ticks = Ticks(records, cache(lambda: session.client("lambda", config=client_config(read_timeout=5))))

    @classmethod
    def connect(cls, table: str, bucket: str, region: str | None = None) -> "Store":
        return cls(session_with_credentials(region), table, bucket)
