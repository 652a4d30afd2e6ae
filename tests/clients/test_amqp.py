"""What unmodified AMQP 0-9-1 clients read from a queue."""

import json
import re
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import pytest
from cloudevents.core.bindings import rabbitmq

from outbox import HERE, NODE, RELAY, Outbox

# Properties by name, and the body.
Message = tuple[dict[str, Any], bytes]
Reader = Callable[[Outbox, str], Message]

HEADERS = {
    "string": "café ☕",
    "integer": -7,
    "wide_integer": 2**53 - 1,
    "float": 0.25,
    "yes": True,
    "no": False,
    "nothing": None,
    "list": [1, "two", 3.5, None, [True]],
    "table": {"region": "eu", "limits": {"daily": 5}},
    "correlation_id": "request-1",
    "traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01",
}


def read_with_pika(outbox: Outbox, queue: str) -> Message:
    [(properties, body)] = outbox.take(queue)
    return {name: value for name, value in vars(properties).items() if value is not None}, body


def read_with_amqplib(outbox: Outbox, queue: str) -> Message:
    message = json.loads(outbox.run(NODE, HERE / "read_one.cjs", outbox.rabbitmq.amqp_url, queue))
    properties = {re.sub("([A-Z])", r"_\1", name).lower(): value for name, value in message["properties"].items()}
    return properties, bytes.fromhex(message["body"])


def typed(value: object) -> str:
    """JSON tells 1 from 1.0 and from True, which == does not."""
    return json.dumps(value, sort_keys=True, indent=1)


each_client = pytest.mark.parametrize("read", [read_with_pika, read_with_amqplib], ids=["pika", "amqplib"])


@each_client
def test_a_client_reads_every_property_and_header_type(outbox: Outbox, read: Reader) -> None:
    outbox.psql("outbox.sql")
    outbox.execute("ALTER TABLE outbox_messages ADD aggregate_version bigint")
    queue, copied = outbox.queue(), outbox.queue("audit")
    outbox.drain()
    started = int(time.time())
    message_id = outbox.insert(
        event_version=2,
        aggregate_version=41,
        payload_json='{"total":12.50,"note":"é"}',
        headers_json=json.dumps(HEADERS | {"huge": 2**64, "CC": ["audit"], "BCC": ["audit"]}),
        created_at="2020-01-01",
    )
    committed = time.time()
    outbox.drain()

    properties, body = read(outbox, queue)

    assert body.decode() == '{"note": "é", "total": 12.50}'
    assert started <= properties.pop("timestamp") <= committed
    headers = properties.pop("headers")
    assert properties == {
        "message_id": message_id,
        "type": "order.paid",
        "content_type": "application/json",
        "correlation_id": "request-1",
        "delivery_mode": 2,
    }
    assert isinstance(headers.pop("outbox_position"), str)
    changed = {"huge": "18446744073709551616", "outbox_header_CC": ["audit"], "outbox_header_BCC": ["audit"]}
    added = {
        "event_type": "order.paid",
        "event_version": 2,
        "aggregate_type": "order",
        "aggregate_id": "7",
        "aggregate_version": 41,
    }
    assert typed(headers) == typed(HEADERS | changed | added)
    assert outbox.depth(copied) == 0


@each_client
def test_a_client_reads_properties_from_columns_and_a_binary_body(outbox: Outbox, read: Reader) -> None:
    outbox.psql("outbox.sql")
    outbox.execute(
        """ALTER TABLE outbox_messages ALTER payload_json TYPE bytea USING '',
           ADD urgency smallint, ADD lifetime interval, ADD answer_to text, ADD format text"""
    )
    queue = outbox.queue()
    columns = ["priority=urgency", "expiration=lifetime", "reply_to=answer_to", "content_type=format"]
    flags = [f"--column={column}" for column in columns]
    outbox.drain(*flags)
    payload = bytes(range(256))
    outbox.insert(
        payload_json=payload, urgency=9, lifetime=timedelta(hours=1), answer_to="replies", format="application/protobuf"
    )
    outbox.drain(*flags)

    properties, body = read(outbox, queue)

    assert body == payload
    expected = {"priority": 9, "expiration": "3600000", "reply_to": "replies", "content_type": "application/protobuf"}
    assert {name: properties.get(name) for name in expected} == expected


def test_the_cloudevents_sdk_parses_a_message_and_its_replay(outbox: Outbox) -> None:
    outbox.psql("outbox.sql")
    queue = outbox.queue()
    outbox.drain("--cloudevents")
    started = time.time()
    message_id = outbox.insert(payload_json='{"total": 12}')
    committed = time.time()
    outbox.drain("--cloudevents")
    outbox.run(RELAY, "replay", "--id", message_id, "--yes")

    messages = outbox.take(queue)

    assert len(messages) == 2
    for properties, body in messages:
        # The SDK makes up a missing id or time, so each is compared with its known value.
        message = rabbitmq.RabbitMQMessage(properties.headers, properties.content_type, body)
        event = rabbitmq.from_rabbitmq_event(message)
        attributes = dict(event.get_attributes())
        assert started <= attributes.pop("time").timestamp() <= committed
        assert attributes == {
            "specversion": "1.0",
            "id": message_id,
            "source": "/outbox-cdc/public.outbox_messages",
            "type": "order.paid",
            "subject": "7",
            "datacontenttype": "application/json",
        }
        assert event.get_data() == {"total": 12}
