"""The standard backlog from many tenants' tables on one slot, and from one table."""

from collections.abc import Iterator

import meter
from contenders import Bench
from database import Backlog, Database
from results import PEAK, Record
from sinks import Queue

TENANTS = 1000
MESSAGES = 80_000
ONE_TABLE = "one table"


def tenants(bench: Bench, contender: str) -> Iterator[Record]:
    backlog = Backlog(bench.scaled(MESSAGES))
    with Database(bench.servers) as database, Queue(bench.servers) as queue:
        bench.prepare(database, contender)
        database.load(backlog)
        yield {"step": ONE_TABLE, **drain(bench, contender, queue, backlog, [])}

    backlog = Backlog(backlog.messages, tenants=bench.scaled(TENANTS))
    flags = ["--table", "tenant_*.outbox_messages"]
    with Database(bench.servers) as database, Queue(bench.servers) as queue:
        database.execute(
            f"""DO $$ BEGIN FOR n IN 0..{backlog.tenants - 1} LOOP
                EXECUTE format('CREATE SCHEMA tenant_%s', n);
                EXECUTE format('CREATE TABLE tenant_%s.outbox_messages (LIKE outbox_messages INCLUDING ALL)', n);
                IF n % 100 = 99 THEN COMMIT; END IF;
            END LOOP; END $$"""
        )
        with bench.start(contender, flags=[*flags, "--exit-when-drained"]) as relay:
            yield {"step": "all tenants, first start and exit", "seconds": relay.finish(), PEAK: relay.peak_megabytes()}
        database.load(backlog)
        yield {"step": "all tenants", "reference_step": ONE_TABLE, **drain(bench, contender, queue, backlog, flags)}


def drain(bench: Bench, contender: str, queue: Queue, backlog: Backlog, flags: list[str]) -> Record:
    """The time to start runs from the launch to the first message."""
    with bench.start(contender, flags=flags) as relay:
        seconds = meter.reach(queue, 1, relay).time - relay.launched
        return {"seconds": seconds, **meter.delivery(queue, backlog.messages, relay)}
