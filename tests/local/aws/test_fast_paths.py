"""The embedded cloud's fast paths must answer as moto does, and leave the same state behind."""

import json
import random
import socket
from collections import Counter
from decimal import Decimal
from functools import partial

import boto3
import pytest
from boto3.dynamodb.conditions import Attr, Key
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.exceptions import ClientError
from moto.dynamodb.models import dynamodb_backends
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from moto.s3.models import s3_backends
from werkzeug import Request, Response
from werkzeug.test import EnvironBuilder

from sandyard.local.aws import sessions, wsgi_server
from sandyard.local.aws.fast_paths import dynamodb, s3
from sandyard.local.aws.wire import ACCOUNT_ID
from sandyard.local.environment import function_credentials
from sandyard.store.dynamo.expressions import Expressions, encode

FAST, SLOW = "eu-west-1", "eu-west-2"
MOTO = DomainDispatcherApplication(create_backend_app)
NAMES = ["a", "b", "count", "members", "group", "order"]
WORDS = ["", "x", "xy", "y", "é", "z" * 2000]
INDEXES = {"keys": ("group", "pk", "KEYS_ONLY"), "whole": ("group", "order", "ALL")}
ODD_VALUES = [{"N": "1e999"}, {"N": "1E+2"}, {"SS": []}, {"SS": ["x", "x"]}, {"B": "AA=="}, {"NULL": False}, {"S": 1}]


def request_to(region, operation, call):
    headers = {
        "X-Amz-Target": f"DynamoDB_20120810.{operation}",
        "Authorization": f"AWS4-HMAC-SHA256 Credential=local/20260101/{region}/dynamodb/aws4_request, Signature=0",
    }
    builder = EnvironBuilder(method="POST", headers=headers, json=call, content_type="application/x-amz-json-1.0")
    return Request(builder.get_environ())


def ask_moto(region, operation, call):
    try:
        return Response.from_app(MOTO, request_to(region, operation, call).environ)
    except Exception:
        return Response("{}", 500)


class Calls:
    """Seeded calls such as the store makes, on few keys so that they meet. Some are malformed."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.choice = self.random.choice

    def key(self):
        return encode({"pk": self.choice(["p", "q", "r"]), "sk": self.choice(["-", "1", "12", "2"])})

    def value(self, name):
        word, number = self.choice(WORDS[1:5]), self.choice([0, 1, -3, 2**40, Decimal("0.25"), Decimal("1.50")])
        usual = {"count": number, "members": {word, self.choice(WORDS[1:5])}, "group": word[0], "order": word}
        if name in usual and self.random.random() < 0.9:
            return usual[name]
        return self.choice([self.choice(WORDS), word, number, True, {word}, [word, number], {"in": {"n": number}}, {}])

    def condition(self, depth=2):
        if depth and self.random.random() < 0.5:
            first, second = self.condition(depth - 1), self.condition(depth - 1)
            return self.choice([first & second, first | second, first | ~second])
        name = self.choice(NAMES)
        attribute, value = Attr(name), self.value(name)
        comparisons = [getattr(attribute, each)(value) for each in ("eq", "ne", "lt", "lte", "gt", "gte")]
        tests = [attribute.exists(), attribute.not_exists(), attribute.is_in([value, "x"]), attribute.contains("x")]
        return self.choice([self.choice(comparisons), *tests])

    def guarded(self):
        return Expressions().condition("ConditionExpression", self.choice([None, self.condition()]))

    def update(self):
        names = self.random.sample([*NAMES, *NAMES, *NAMES, "sk"], self.random.randint(1, 3))
        assign, add, discard = {}, {}, {}
        for name in names:
            into = self.choice({"count": [assign, add, add], "members": [assign, add, discard]}.get(name, [assign]))
            into[name] = None if into is assign and self.random.random() < 0.2 else self.value(name)
        shown = self.choice([{}, {"ReturnValuesOnConditionCheckFailure": "ALL_OLD"}])
        return {"TableName": "t", "Key": self.key()} | shown | self.guarded().changes(assign, add, discard).parameters()

    def put(self):
        item = encode({name: self.value(name) for name in self.random.sample(NAMES, 4)})
        return {"TableName": "t", "Item": self.key() | item} | self.guarded().parameters()

    def query(self):
        index = self.choice([None, *INDEXES])
        partition, sort = INDEXES[index][:2] if index else ("pk", "sk")
        where = Key(partition).eq(self.choice("xy" if index else "pq"))
        if comparison := self.choice([None, None, "eq", "lt", "lte", "gt", "gte", "begins_with"]):
            where &= getattr(Key(sort), comparison)(self.choice(["1", "q", "x"]))
        call = {"TableName": "t", "Limit": self.choice([1, 2, 1000]), "ScanIndexForward": self.choice([True, False])}
        call |= {"IndexName": index} if index else {"ConsistentRead": True}
        return call | Expressions().condition("KeyConditionExpression", where).parameters()

    def next(self):
        operation, make = self.choice(
            [
                ("GetItem", lambda: {"TableName": "t", "Key": self.key(), "ConsistentRead": True}),
                ("BatchGetItem", lambda: {"RequestItems": {"t": {"Keys": [self.key(), self.key()]}}}),
                ("Query", self.query),
                ("PutItem", self.put),
                ("UpdateItem", self.update),
                ("UpdateItem", lambda: self.update() | {"ReturnValues": "ALL_NEW"}),
                ("TransactWriteItems", lambda: {"TransactItems": [{"Update": self.update()} for _ in range(2)]}),
            ]
        )
        call = make()
        return operation, self.spoil(call) if self.random.random() < 0.15 else call

    def spoil(self, call):
        values, names = (call.get(f"ExpressionAttribute{part}", {}) for part in ("Values", "Names"))
        odd = self.choice([*ODD_VALUES, {"S": "z" * 500_000}])
        return call | self.choice(
            [
                {"TableName": "missing"},
                {"Key": {"pk": {"S": ""}, "sk": {"S": "-"}}},
                {"Key": {"pk": {"S": "p"}}},
                {"ConsistentRead": True},
                {"Item": self.key() | {"a": odd}},
                {"ExpressionAttributeValues": dict.fromkeys(values, odd)},
                {"ExpressionAttributeValues": values | {":unused": {"S": "x"}}},
                {"ExpressionAttributeValues": dict(list(values.items())[1:])},
                {"ExpressionAttributeNames": names | {"#unused": "a"}},
                {"ExpressionAttributeNames": dict.fromkeys(names, "a")},
                {"ConditionExpression": f"(({call.get('ConditionExpression')}))"},
            ]
        )


@pytest.fixture
def tables():
    def schema(partition, sort):
        return [{"AttributeName": partition, "KeyType": "HASH"}, {"AttributeName": sort, "KeyType": "RANGE"}]

    table = {
        "TableName": "t",
        "KeySchema": schema("pk", "sk"),
        "AttributeDefinitions": [{"AttributeName": n, "AttributeType": "S"} for n in ("pk", "sk", "group", "order")],
        "GlobalSecondaryIndexes": [
            {"IndexName": name, "KeySchema": schema(partition, sort), "Projection": {"ProjectionType": projection}}
            for name, (partition, sort, projection) in INDEXES.items()
        ],
        "BillingMode": "PAY_PER_REQUEST",
    }
    for region in (FAST, SLOW):
        assert ask_moto(region, "CreateTable", table).status_code == 200
    yield
    for region in (FAST, SLOW):
        ask_moto(region, "DeleteTable", {"TableName": "t"})


def stored(region):
    items = dynamodb_backends[ACCOUNT_ID][region].tables["t"].all_items()
    return {(item.hash_key.value, item.range_key.value): item.to_json() for item in items}


def outcome(response):
    return response.status_code, response.headers.get("X-Amzn-ErrorType"), json.loads(response.get_data())


@pytest.mark.parametrize("seed", range(2))
def test_dynamodb_answers_and_stores_as_moto_does(tables, seed):
    calls, taken = Calls(seed), Counter()
    for _ in range(250):
        operation, call = calls.next()
        fast = dynamodb.answer(request_to(FAST, operation, call), FAST)
        if fast is None:
            assert stored(FAST) == stored(SLOW), call
            ask_moto(FAST, operation, call)
        slow = ask_moto(SLOW, operation, call)
        if fast is not None:
            assert outcome(fast) == outcome(slow), call
            taken[operation, fast.status_code] += 1
        assert stored(FAST) == stored(SLOW), call
    assert len(taken) == 9, taken  # every operation, and a refusal of every write
    assert taken.total() > 125


@pytest.fixture(scope="module")
def buckets():
    """Yield an S3 client for the fast path and one for moto alone, and a count of the calls that the first took."""
    taken = Counter()

    def application(is_fast, environ, start_response):
        if is_fast and (answer := s3.answer(Request(environ, populate_request=False))):
            taken[environ["REQUEST_METHOD"], answer.status_code] += 1
            return answer(environ, start_response)
        return MOTO(environ | {"RAW_URI": environ["REQUEST_URI"]}, start_response)

    session, clients = boto3.Session("local", "local", "token", "us-east-1"), {}
    for name in ("fast", "slow"):
        listener = socket.create_server(("127.0.0.1", 0))
        wsgi_server.start(partial(application, name == "fast"), listener)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        clients[name] = session.client("s3", endpoint_url=address, config=Config(retries={"total_max_attempts": 1}))
        clients[name].create_bucket(Bucket=name)
        clients[name].put_bucket_versioning(Bucket=name, VersioningConfiguration={"Status": "Enabled"})
    yield clients, taken
    for name in clients:
        del s3_backends[ACCOUNT_ID]["aws"].buckets[name]


def s3_outcome(client, operation, **call):
    try:
        reply = getattr(client, operation)(**call)
    except ClientError as error:
        return error.response["Error"]["Code"]
    status, body = reply.pop("ResponseMetadata")["HTTPStatusCode"], reply.pop("Body", None)
    return status, body and body.read(), reply | {name: name in reply for name in ("LastModified", "VersionId")}


def test_s3_answers_and_stores_as_moto_does(buckets):
    (clients, taken), generator = buckets, random.Random(1)
    etag = '"none"'
    for _ in range(150):
        first, body = generator.choice([0, 0, 3, 10, 99_999]), generator.randbytes(generator.choice([0, 10, 40_000]))
        operation, call = generator.choice(
            [
                ("put_object", {"Body": body}),
                ("put_object", {"Body": body, "IfNoneMatch": "*"}),
                ("put_object", {"Body": body, "ContentType": "text/plain", "Metadata": {"a": "b"}}),
                ("get_object", {}),
                ("get_object", {"IfNoneMatch": etag}),
                *2 * [("get_object", {"Range": f"bytes={first}-{generator.choice([0, 9, 500, 10**6])}"})],
                ("head_object", {"ChecksumMode": "ENABLED"}),
                ("delete_object", {}),
            ]
        )
        key = generator.choice(["a/b.json", "a/b.json", "with space"])
        fast, slow = (s3_outcome(client, operation, Bucket=name, Key=key, **call) for name, client in clients.items())
        assert fast == slow, (operation, key, call.keys())
        if operation == "put_object" and key != "with space" and isinstance(slow, tuple):
            etag = slow[2]["ETag"]
    assert taken.keys() == {("PUT", 200), ("GET", 200), ("GET", 206), ("GET", 304)}


@pytest.mark.parametrize("changed", [None, "data", "X-Amz-Target", "X-Amz-Date", "X-Amz-Security-Token", "Host", "key"])
def test_a_plain_signature_is_judged_as_botocore_judges_it(changed):
    secret, token = function_credentials("api", "another" if changed == "key" else "cloud")
    headers = {"X-Amz-Target": "DynamoDB_20120810.GetItem", "Content-Type": "application/x-amz-json-1.0"}
    signed = AWSRequest("POST", "http://localhost/", headers, b"{}")
    SigV4Auth(Credentials("api", secret, token), "dynamodb", FAST).add_auth(signed)
    sent = dict(signed.headers) | ({changed: "20200101T000000Z"} if changed else {})
    request = Request(EnvironBuilder(method="POST", headers=sent, data=sent.get("data", "{}")).get_environ())
    assert sessions._is_plainly_signed(request, "cloud") is sessions._is_signed(request, "cloud") is (changed is None)
