import itertools
import signal
from collections.abc import Iterator
from contextlib import ExitStack

import pytest

from harness.servers import Postgres, RabbitMQ
from harness.workspace import Workspace
from outbox import Outbox

numbers = itertools.count()


@pytest.fixture(scope="session")
def servers() -> Iterator[tuple[Postgres, RabbitMQ]]:
    # pytest tears down after an interrupt, and not after other signals.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with ExitStack() as cleanup:
        workspace = Workspace(cleanup, "clients", parent="/tmp")
        postgres = Postgres(workspace, "fsync=off", "max_replication_slots=100")
        rabbitmq = RabbitMQ(workspace)
        postgres.wait_until_ready()
        rabbitmq.wait_until_ready()
        yield postgres, rabbitmq


@pytest.fixture
def outbox(servers: tuple[Postgres, RabbitMQ]) -> Iterator[Outbox]:
    with ExitStack() as cleanup:
        yield Outbox(Workspace(cleanup, "clients"), *servers, f"test_{next(numbers)}")
