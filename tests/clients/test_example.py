"""examples/orders, with crashes placed by triggers instead of by timing."""

from collections import Counter
from collections.abc import Iterable
from functools import partial

import pytest

from harness.process import wait_for
from outbox import ORDERS, RELAY, Outbox

SHIPPED = "SELECT order_id FROM shipments ORDER BY order_id"


@pytest.fixture(autouse=True)
def set_up(outbox: Outbox) -> None:
    outbox.channel.queue_delete("fulfilment")
    outbox.channel.queue_delete("fulfilment.unreadable")
    outbox.run(ORDERS, "setup")
    outbox.run(RELAY, "init")


def confirm(outbox: Outbox, orders: Iterable[int]) -> None:
    outbox.run(ORDERS, "confirm", *map(str, orders))


def fulfil_through(outbox: Outbox, last_order: int) -> list[int]:
    """Runs a consumer until it ships that order, and returns the orders whose copies it ignored."""
    consumer = outbox.start(ORDERS, "fulfil")
    consumer.wait_for_output(f"shipped order {last_order},")
    copies = [line for line in consumer.output().splitlines() if line.startswith("ignored a copy")]
    return [int(line.split(",")[0].split()[-1]) for line in copies]


def test_each_order_ships_once_when_the_relay_is_killed(outbox: Outbox) -> None:
    # An unroutable row behind the order's event keeps the slot before their commit, though the event is out.
    outbox.execute(
        """CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
               INSERT INTO outbox_messages (aggregate_type, aggregate_id, event_type, payload_json)
               VALUES ('stall', 'stall', 'stall.' || NEW.aggregate_id, '{}');
               RETURN NULL;
           END $$;
           CREATE TRIGGER stall AFTER INSERT ON outbox_messages FOR EACH ROW
               WHEN (NEW.aggregate_id IN ('10', '20', '30')) EXECUTE FUNCTION stall()"""
    )
    witness = outbox.queue("order.confirmed")
    outbox.drain()
    confirm(outbox, range(1, 41))
    arrived: Counter[int] = Counter()

    def has_arrived(order: int) -> bool:
        arrived.update(int(properties.headers["aggregate_id"]) for properties, _ in outbox.take(witness))
        return order in arrived

    for order in (10, 20, 30):
        relay = outbox.start(RELAY)
        wait_for(partial(has_arrived, order), f"order {order} to arrive")
        relay.wait_for_output(f"stall.{order}")
        relay.kill()
        outbox.queue(f"stall.{order}")
    outbox.drain()
    assert has_arrived(40)

    ignored = fulfil_through(outbox, 40)

    assert all(arrived[order] >= 2 for order in (10, 20, 30))
    assert Counter(ignored) == arrived - Counter(range(1, 41))
    assert outbox.column(SHIPPED) == list(range(1, 41))


@pytest.mark.parametrize(
    ("timing", "is_committed"), [("IMMEDIATE", False), ("DEFERRED", True)], ids=["before_commit", "before_ack"]
)
def test_each_order_ships_once_when_the_consumer_is_killed(outbox: Outbox, timing: str, is_committed: bool) -> None:
    # A deferred trigger waits inside COMMIT, which Postgres finishes although the client has died.
    outbox.execute(
        f"""CREATE FUNCTION pause() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                PERFORM pg_advisory_xact_lock(1);
                RETURN NULL;
            END $$;
            CREATE CONSTRAINT TRIGGER pause AFTER INSERT ON shipments DEFERRABLE INITIALLY {timing} FOR EACH ROW
                WHEN (NEW.order_id = 5) EXECUTE FUNCTION pause();
            SELECT pg_advisory_lock(1)"""
    )
    confirm(outbox, range(1, 11))
    outbox.drain()
    consumer = outbox.start(ORDERS, "fulfil")
    paused = "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"
    [backend] = wait_for(lambda: outbox.column(paused), "the consumer to pause")
    consumer.kill()
    outbox.execute("SELECT pg_advisory_unlock(1)")
    wait_for(lambda: not outbox.column(f"SELECT pid FROM pg_stat_activity WHERE pid = {backend}"), "its backend to end")
    assert outbox.column(SHIPPED) == [1, 2, 3, 4] + [5] * is_committed
    wait_for(lambda: outbox.depth("fulfilment") >= 6, "its messages to return to the queue")

    ignored = fulfil_through(outbox, 10)

    assert (5 in ignored) == is_committed
    assert outbox.column(SHIPPED) == list(range(1, 11))


def test_a_failed_outbox_insert_rolls_its_order_back(outbox: Outbox) -> None:
    outbox.execute("ALTER TABLE outbox_messages ADD CONSTRAINT not_two CHECK (aggregate_id <> '2')")

    assert "not_two" in outbox.refusal(ORDERS, "confirm", "1", "2")

    outbox.drain()
    assert outbox.column("SELECT id FROM orders") == [1]
    assert [body for _, body in outbox.take("fulfilment")] == [b'{"order_id": 1}']


def test_an_order_that_is_confirmed_twice_has_one_event(outbox: Outbox) -> None:
    confirm(outbox, [1, 1])

    assert outbox.column("SELECT aggregate_id FROM outbox_messages") == ["1"]


def test_an_unreadable_message_is_set_aside_and_stops_nothing(outbox: Outbox) -> None:
    unreadable = outbox.insert(event_type="order.confirmed", payload_json='{"order_id": "seven"}')
    confirm(outbox, [1])
    outbox.drain()

    fulfil_through(outbox, 1)

    [(properties, _)] = wait_for(lambda: outbox.take("fulfilment.unreadable"), "the message to be set aside")
    assert properties.message_id == unreadable
    assert outbox.column(SHIPPED) == [1]
