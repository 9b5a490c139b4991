import boto3
import pytest
from botocore.exceptions import NoCredentialsError

from sandyard.store.connect import Store


def test_no_client_is_made_while_there_are_no_credentials(monkeypatch):
    """It would stay without them, where a process that exits is started again."""
    monkeypatch.setattr(boto3.Session, "get_credentials", lambda _: None)
    with pytest.raises(NoCredentialsError):
        Store.connect("records", "objects", "us-east-1")
