"""The `berth` command. Each subcommand imports its heavy libraries only when it runs."""

import atexit
import errno
import gc
import os
import signal
import stat
import sys
from collections.abc import Callable

from berth.cli.huge_pages import restart_with_huge_pages

# Berth sizes its own thread pools to the CPU quota. These would start a thread per host core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
_COMMAND = "".join(sys.argv[1:2])
_IS_SERVER = _COMMAND in ("serve", "tei")  # A server sizes its tokenizer pool from --threads.
os.environ.setdefault("TOKENIZERS_PARALLELISM", str(_IS_SERVER).lower())
# transformers warns that torch is missing, which Berth does not need.
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


def main() -> None:
    if _IS_SERVER:
        restart_with_huge_pages()

    from berth.cli.app import make_app

    run_reporting_errors(lambda: make_app(_COMMAND)(prog_name="berth"))


def run_reporting_errors(program: Callable[[], None]) -> None:
    """Runs `program`. An error that a user can fix exits with one line and no traceback."""
    from berth.errors import BerthError

    atexit.register(gc.freeze)  # Collecting at exit takes over a second once torch is imported.
    # Leave through `finally` blocks, so that a terminated export clears its scratch files.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        program()
    except BerthError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {_describe(error)}")


def _describe(error: OSError) -> str:
    places = [str(name) for name in (error.filename, error.filename2) if name]
    if not places and error.errno == errno.ENOSPC and _output_is_on_a_full_disk():
        places = ["standard output"]
    reason = error.strerror or str(error)
    return f"{reason}: {' to '.join(places)}" if places else reason


def _output_is_on_a_full_disk() -> bool:
    return stat.S_ISREG(os.fstat(1).st_mode) and not os.fstatvfs(1).f_bavail
