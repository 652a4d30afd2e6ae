"""What unmodified clients read from a stream."""

import asyncio
import json
from types import SimpleNamespace
from typing import Any

import rstream
from rstream.superstream import HashRoutingMurmurStrategy

from harness.network import HOST
from harness.process import PATIENCE_SECONDS
from outbox import HERE, NODE, RELAY, Outbox

SCALARS = {
    "string": "café ☕",
    "integer": -7,
    "wide_integer": 2**40,
    "float": 0.25,
    "yes": True,
    "nothing": None,
    "correlation_id": "request-1",
}
NESTED = {"list": [1, "two"], "table": {"region": "eu"}}
HEADERS = SCALARS | {
    "list": '[1,"two"]',
    "table": '{"region":"eu"}',
    "event_type": "order.paid",
    "event_version": 1,
    "aggregate_type": "order",
    "aggregate_id": "7",
}
BODY = b'{"total": 12.50}'
KEYS = [*(str(number) for number in range(1, 25)), "order-1001", "café", "注文", "0198c5f2-7b1e-7c3a-9d44-5e6f70819aab"]


def read_with_rstream(outbox: Outbox, streams: list[str], count: int) -> list[tuple[str, Any]]:
    """The first messages of the streams together, each beside its stream's name."""

    async def read() -> list[tuple[str, Any]]:
        arrived: asyncio.Queue[tuple[str, Any]] = asyncio.Queue()
        consumer = rstream.Consumer(HOST, outbox.rabbitmq.stream_port, username="guest", password="guest")
        async with asyncio.timeout(PATIENCE_SECONDS), consumer:
            for stream in streams:
                await consumer.subscribe(
                    stream,
                    lambda message, context: arrived.put_nowait((context.stream, message)),
                    decoder=rstream.amqp_decoder,
                )
            return [await arrived.get() for _ in range(count)]

    return asyncio.run(read())


def text(value: object) -> object:
    """rstream leaves strings as bytes."""
    return value.decode() if isinstance(value, bytes) else value


def stream_one_row(outbox: Outbox) -> str:
    outbox.psql("outbox.sql")
    outbox.drain(*outbox.stream_flags())
    message_id = outbox.insert(payload_json=BODY.decode(), headers_json=json.dumps(SCALARS | NESTED))
    outbox.drain(*outbox.stream_flags())
    return message_id


def test_rstream_reads_the_id_type_headers_and_body(outbox: Outbox) -> None:
    message_id = stream_one_row(outbox)

    [(_, message)] = read_with_rstream(outbox, [outbox.name], 1)

    properties = message.properties
    assert text(properties.message_id) == message_id
    assert text(properties.subject) == "order.paid"
    assert text(properties.content_type) == "application/json"
    assert text(properties.correlation_id) == "request-1"
    headers = {text(name): text(value) for name, value in message.application_properties.items()}
    assert isinstance(headers.pop("outbox_position"), str)
    assert headers == HEADERS
    assert message.body == BODY


def test_an_amqp_consumer_reads_the_id_type_headers_and_body(outbox: Outbox) -> None:
    message_id = stream_one_row(outbox)

    outbox.channel.basic_qos(prefetch_count=1)
    from_start = {"x-stream-offset": "first"}
    delivery, properties, body = next(
        outbox.channel.consume(outbox.name, arguments=from_start, inactivity_timeout=PATIENCE_SECONDS)
    )

    assert delivery is not None
    assert properties.message_id == message_id
    # RabbitMQ 3.10 leaves this property out. The header event_type is there on every version.
    assert properties.type == "order.paid" or (properties.type is None and outbox.rabbitmq.version() < (4, 0))
    assert properties.content_type == "application/json"
    assert properties.correlation_id == "request-1"
    assert {name: properties.headers[name] for name in HEADERS} == HEADERS
    assert body == BODY


async def rstream_partitions(partitions: list[str]) -> dict[str, str]:
    async def as_is(value: Any) -> Any:
        return value

    strategy: Any = HashRoutingMurmurStrategy(as_is)
    metadata: Any = SimpleNamespace(partitions=lambda: as_is(partitions))
    return {key: (await strategy.route(key, metadata))[0] for key in KEYS}


def test_an_aggregate_goes_to_the_partition_that_the_javascript_client_picks(outbox: Outbox) -> None:
    outbox.psql("outbox.sql")
    flags = [*outbox.stream_flags(), "--partitions", "3"]
    if outbox.rabbitmq.version() < (3, 13):
        assert "add_super_stream" in outbox.refusal(RELAY, "--exit-when-drained", *flags)
        outbox.rabbitmq_streams("add_super_stream", outbox.name, "--partitions", "3")
    outbox.drain(*flags)
    for key in KEYS:
        outbox.insert(aggregate_id=key)
    outbox.drain(*flags)

    partitions = [f"{outbox.name}-{index}" for index in range(3)]
    messages = read_with_rstream(outbox, partitions, len(KEYS))

    by_relay = {text(message.application_properties[b"aggregate_id"]): partition for partition, message in messages}
    hashes = json.loads(outbox.run(NODE, HERE / "hash_keys.cjs", *KEYS))
    assert by_relay == {key: partitions[number % 3] for key, number in zip(KEYS, hashes, strict=True)}
    assert set(by_relay.values()) == set(partitions)
    # docs/consumers.md warns of this: rstream has a hash of its own.
    assert by_relay != asyncio.run(rstream_partitions(partitions))
