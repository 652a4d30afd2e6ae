"""The optional files in sql/. Each is run twice, since a migration may be."""

import json
from typing import Any

import psycopg
import pytest

from harness.process import wait_for
from outbox import RELAY, Outbox

ORDERS_TABLE = "CREATE TABLE orders (id bigint PRIMARY KEY, status text, total_cents bigint, card text)"


def test_the_triggers_rows_are_delivered(outbox: Outbox) -> None:
    outbox.psql("outbox.sql", "trigger.sql", "trigger.sql")
    outbox.execute(ORDERS_TABLE)
    outbox.execute(
        """CREATE TRIGGER order_placed AFTER INSERT ON orders FOR EACH ROW
               EXECUTE FUNCTION outbox_write('order', 'order.placed', 'id');
           CREATE TRIGGER order_confirmed AFTER UPDATE ON orders FOR EACH ROW
               WHEN (NEW.status = 'confirmed' AND OLD.status <> 'confirmed')
               EXECUTE FUNCTION outbox_write('order', 'order.confirmed', 'id', 'total_cents');
           CREATE TRIGGER order_deleted AFTER DELETE ON orders FOR EACH ROW
               EXECUTE FUNCTION outbox_write('order', 'order.deleted', 'id', 'status')"""
    )
    queue = outbox.queue()
    outbox.drain()
    outbox.execute("INSERT INTO orders VALUES (1, 'new', 1250, 'private')")
    outbox.execute("BEGIN; INSERT INTO orders VALUES (2, 'new'); ROLLBACK")
    outbox.execute("UPDATE orders SET status = 'confirmed'; UPDATE orders SET card = NULL; DELETE FROM orders")
    outbox.drain()

    messages = outbox.take(queue)

    assert [(properties.type, json.loads(body)) for properties, body in messages] == [
        ("order.placed", {"id": 1}),
        ("order.confirmed", {"id": 1, "total_cents": 1250}),
        ("order.deleted", {"id": 1, "status": "confirmed"}),
    ]
    aggregates = {
        (properties.headers["aggregate_type"], properties.headers["aggregate_id"]) for properties, _ in messages
    }
    assert aggregates == {("order", "1")}


@pytest.mark.parametrize(
    ("when", "arguments", "complaint"),
    [
        ("BEFORE", "'order', 'placed', 'id'", "wrongly"),
        ("AFTER", "'order', 'placed'", "wrongly"),
        ("AFTER", "'order', 'placed', 'id', 'totl'", "names the column totl"),
    ],
)
def test_a_mistaken_trigger_fails_the_change(outbox: Outbox, when: str, arguments: str, complaint: str) -> None:
    outbox.psql("outbox.sql", "trigger.sql")
    outbox.execute(ORDERS_TABLE)
    outbox.execute(
        f"CREATE TRIGGER placed {when} INSERT ON orders FOR EACH ROW EXECUTE FUNCTION outbox_write({arguments})"
    )

    with pytest.raises(psycopg.errors.RaiseException, match=complaint):
        outbox.execute("INSERT INTO orders VALUES (1)")


def test_the_partitioned_table_has_the_standard_columns(outbox: Outbox) -> None:
    columns = """SELECT concat_ws(' ', column_name, data_type, character_maximum_length, is_nullable, column_default)
                 FROM information_schema.columns WHERE table_name = 'outbox_messages' ORDER BY ordinal_position"""
    outbox.psql("outbox.sql")
    standard = outbox.column(columns)
    outbox.execute("DROP TABLE outbox_messages")
    outbox.psql("outbox_partitioned.sql")

    assert outbox.column(columns) == standard


def test_the_partitioned_table_is_relayed_and_pruned_by_the_day(outbox: Outbox) -> None:
    outbox.psql("outbox_partitioned.sql", "outbox_partitioned.sql", "indexes.sql")
    queue = outbox.queue()
    outbox.drain()
    outbox.start(RELAY)
    ids = [outbox.insert(), outbox.insert(created_at="2020-01-01")]
    made = outbox.column("SELECT outbox_make_partitions('2020-01-01', '2020-01-02')")
    ids.append(outbox.insert(created_at="2020-01-02"))

    assert made == ["outbox_messages_20200102"], "the first day's row is in the default partition, and stays there"
    homes = "SELECT tableoid::regclass::text FROM outbox_messages ORDER BY created_at"
    [today] = outbox.column("SELECT 'outbox_messages_' || to_char(max(created_at), 'YYYYMMDD') FROM outbox_messages")
    assert outbox.column(homes) == ["outbox_messages_default", *made, today]

    def prune(option: str) -> Any:
        return json.loads(outbox.run(RELAY, "prune", "--older-than", "7d", "--json", option))

    wait_for(lambda: prune("--dry-run")["spared_rows"] == 0, "the old rows to count as delivered")
    pruned = prune("--yes")

    assert (pruned["partitions"], pruned["rows"]) == (["public.outbox_messages_20200102"], 1)
    assert outbox.column(homes) == [today]
    assert [properties.message_id for properties, _ in outbox.take(queue)] == ids


@pytest.mark.parametrize(
    ("command", "index"),
    [
        (["replay", "--aggregate-id", "5"], "outbox_messages_aggregate_id"),
        (["replay", "--since", "2020-01-01", "--until", "2020-01-02"], "outbox_messages_created_at"),
        (["prune", "--older-than", "7d"], "outbox_messages_created_at"),
    ],
)
def test_a_command_uses_its_index(outbox: Outbox, command: list[str], index: str) -> None:
    outbox.psql("outbox.sql", "indexes.sql", "indexes.sql")
    outbox.execute(
        """INSERT INTO outbox_messages (aggregate_type, aggregate_id, event_type, payload_json)
           SELECT 'order', n, 'order.paid', '{}' FROM generate_series(1, 5000) n;
           ANALYZE outbox_messages"""
    )
    outbox.insert(created_at="2020-01-01 12:00")
    outbox.run(RELAY, "init", "--start-from", "now")
    scans = f"SELECT idx_scan FROM pg_stat_user_indexes WHERE indexrelname = '{index}'"
    assert outbox.column(scans) == [0]

    outbox.run(RELAY, *command, "--dry-run")

    assert wait_for(lambda: outbox.column(scans)[0] > 0, f"a scan of {index}")


def test_the_inbox_tells_consumers_apart(outbox: Outbox) -> None:
    outbox.psql("inbox.sql")
    record = "INSERT INTO processed_messages (consumer, message_id) VALUES (%s, '1') ON CONFLICT DO NOTHING"

    inserted = [outbox.database.execute(record, [name]).rowcount for name in ("billing", "fulfilment", "billing")]

    assert inserted == [1, 1, 0]


def test_the_inbox_clean_up_keeps_recent_ids(outbox: Outbox) -> None:
    outbox.psql("inbox.sql", "inbox.sql")
    outbox.execute(
        """INSERT INTO processed_messages SELECT 'c', n, now() - interval '31 days' FROM generate_series(1, 12000) n;
           INSERT INTO processed_messages VALUES ('c', 'month', now() - interval '29 days'), ('c', 'today', now())"""
    )
    kept = "SELECT message_id FROM processed_messages ORDER BY processed_at"

    outbox.execute("CALL forget_processed_messages()")
    assert outbox.column(kept) == ["month", "today"]

    outbox.execute("CALL forget_processed_messages('14 days')")
    assert outbox.column(kept) == ["today"]

    with pytest.raises(psycopg.errors.RaiseException, match="positive"):
        outbox.execute("CALL forget_processed_messages('-1 day')")
