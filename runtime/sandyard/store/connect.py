"""Connects to one platform's DynamoDB table and S3 bucket."""

from functools import cache

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from sandyard.store.changes import ChangesFunction
from sandyard.store.dynamo.replies import parse_directly
from sandyard.store.dynamo.table import StoreBusyError, Table
from sandyard.store.hosts.inbox import HostInboxes
from sandyard.store.hosts.launches import Launches
from sandyard.store.hosts.records import Hosts
from sandyard.store.images.build_logs import BuildLogs
from sandyard.store.images.builds import Builds
from sandyard.store.images.releases import Releases
from sandyard.store.images.step_notes import StepNotes
from sandyard.store.leases import Leases
from sandyard.store.objects import DownloadError
from sandyard.store.runs.records import Runs
from sandyard.store.settings import SettingsSource, SettingsUnavailableError
from sandyard.store.teams.api_keys import ApiKeys
from sandyard.store.teams.quotas import Quotas
from sandyard.store.teams.rates import Rates
from sandyard.store.teams.records import Teams
from sandyard.store.teams.tickets import Tickets
from sandyard.store.teams.usage import Usage
from sandyard.store.templates.files import SIGNING_CONFIG, Logins, Uploads
from sandyard.store.templates.queue import BuildQueue
from sandyard.store.templates.records import Templates
from sandyard.store.templates.sweeps import TemplateSweeps
from sandyard.store.templates.upload_sessions import UploadSessions
from sandyard.store.ticks import Ticks
from sandyard.store.workspaces.checkpoints import Checkpoints
from sandyard.store.workspaces.idempotency import IdempotencyKeys
from sandyard.store.workspaces.metrics import Metrics
from sandyard.store.workspaces.names import WorkspaceNames
from sandyard.store.workspaces.pauses import Pauses
from sandyard.store.workspaces.pending import PendingCreates
from sandyard.store.workspaces.records import Workspaces

# What any call may raise while AWS is out of reach or throttling.
STORE_ERRORS = (BotoCoreError, ClientError, DownloadError, SettingsUnavailableError, StoreBusyError)


def client_config(read_timeout: float, attempts: int = 4) -> Config:
    """Return a botocore configuration with short timeouts.

    The default is a minute, longer than any caller here waits.
    """
    return Config(
        connect_timeout=2,
        read_timeout=read_timeout,
        retries={"mode": "standard", "total_max_attempts": attempts},
        max_pool_connections=32,
        tcp_keepalive=True,
    )


def session_with_credentials(region: str | None) -> boto3.Session:
    """Return a boto3 session, or raise if it has no credentials yet.

    A client that is made without credentials never looks for them again.
    """
    session = boto3.Session(region_name=region)
    if session.get_credentials() is None:
        raise NoCredentialsError
    return session


class Store:
    """Access to all of a platform's records, with one attribute for each kind. Calls block, and are thread-safe."""

    def __init__(self, session: boto3.Session, table: str, bucket: str) -> None:
        self.name = table
        self.bucket = bucket
        self.s3 = session.client("s3", config=client_config(read_timeout=10))
        # Heartbeats and creates wait behind this read, and the last settings will do.
        self.settings = SettingsSource(session.client("s3", config=client_config(read_timeout=2, attempts=2)), bucket)

        # `Table` builds every request, and checking each against the model is a good part of a create's time.
        unchecked = client_config(read_timeout=2).merge(Config(parameter_validation=False))
        dynamodb = session.client("dynamodb", config=unchecked)
        dynamodb.meta.events.register("before-parse.dynamodb", parse_directly)
        records = Table(dynamodb, table)
        self.workspaces = Workspaces(records)
        self.pauses = Pauses(self.workspaces)
        self.runs = Runs(records, self.workspaces)
        self.names = WorkspaceNames(records)
        self.pending = PendingCreates(records)
        self.checkpoints = Checkpoints(records)
        self.quotas = Quotas(records, self.workspaces)
        self.requests = IdempotencyKeys(records)
        self.rates = Rates(records)
        self.teams = Teams(records)
        self.metrics = Metrics(records)
        self.usage = Usage(records)
        self.builds = Builds(records)
        self.build_logs = BuildLogs(self, records)
        self.templates = Templates(records)
        self.template_sweeps = TemplateSweeps(records)
        self.build_queue = BuildQueue(records)
        self.uploads = Uploads(self, cache(lambda: session.client("s3", config=SIGNING_CONFIG)))
        self.upload_sessions = UploadSessions(
            cache(lambda: session.client("sts", config=client_config(read_timeout=5)))
        )
        self.logins = Logins(self)
        self.step_notes = StepNotes(records)
        self.releases = Releases(records)
        self.hosts = Hosts(records)
        self.launches = Launches(records)
        self.inboxes = HostInboxes(records)
        self.leases = Leases(records)
        self.api_keys = ApiKeys(records)
        self.tickets = Tickets(records)
        lambda_client = cache(lambda: session.client("lambda", config=client_config(read_timeout=5)))
        self.ticks = Ticks(records, lambda_client)
        self.changes_function = ChangesFunction(lambda_client)

    @classmethod
    def connect(cls, table: str, bucket: str, region: str | None = None) -> "Store":
        return cls(session_with_credentials(region), table, bucket)
