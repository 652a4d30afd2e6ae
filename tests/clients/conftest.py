import contextlib
import itertools
import signal
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness import Outbox, Servers  # noqa: E402

numbers = itertools.count()


@pytest.fixture(scope="session")
def servers():
    # pytest tears down after an interrupt, and not after other signals.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with contextlib.ExitStack() as cleanup:
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="outbox-clients-", dir="/tmp")))
        # Started by root, Postgres runs as nobody.
        directory.chmod(0o711)
        yield Servers(directory, cleanup)


@pytest.fixture
def outbox(servers):
    with contextlib.ExitStack() as cleanup:
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="outbox-clients-")))
        yield Outbox(servers, f"test_{next(numbers)}", directory, cleanup)
