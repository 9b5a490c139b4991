import pytest

from sandyard.store.dynamo.table import Table, key


@pytest.mark.parametrize("more", [{}, {"data": b"\xff"}, {"nested": {"all": {b"a", b"b"}}}, {"B": '"B":'}])
def test_a_reply_reads_as_it_does_when_botocore_parses_it(store, mocked_session, more):
    table, plain = store.workspaces._table, Table(mocked_session.client("dynamodb"), store.name)
    item = key("a") | {"text": "é", "number": 1.5, "yes": True, "set": {"x"}, "list": [1, {"none": None}]} | more
    table.put(item)
    assert table.get(key("a")) == plain.get(key("a")) == item
    assert list(table.get_many([key("a"), key("b")])) == [item]
