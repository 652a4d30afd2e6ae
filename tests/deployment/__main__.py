import os
import sys
from contextlib import ExitStack
from pathlib import Path

from deployment.checks import Checks
from deployment.files import check_files
from deployment.live import check_live
from harness.process import exit_on_signals
from harness.workspace import Workspace


def main() -> int:
    parts = sys.argv[1:] or ["files", "live"]
    exit_on_signals()
    with ExitStack() as cleanup:
        checks = Checks(Workspace(cleanup, "deploy"))
        if "files" in parts:
            with checks.check("the file checks ran to the end"):
                check_files(checks)
        if "live" in parts:
            with checks.check("the live checks ran to the end"):
                check_live(checks, Path(os.environ["OUTBOX_CDC"]).resolve())
    print(f"deploy: {checks.passed} passed, {checks.failed} failed")
    return 1 if checks.failed else 0


if __name__ == "__main__":
    sys.exit(main())
