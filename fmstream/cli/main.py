"""The process: its set-up, and the way each failure ends it."""

import contextlib
import gc
import json
import logging
import os
import signal
import sys
from typing import NoReturn

from fmstream.cli.commands import app
from fmstream.cli.console import LogLines
from fmstream.cli.streams import flush_or_drop_output, occupy_closed_streams, say
from fmstream.errors import FmstreamError, StoppedError, TooLargeError
from fmstream.progress import log


class _WithoutPandas:
    """pyarrow imports pandas whenever it can. No command needs it, and it costs 0.15 s."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("the fmstream command does not use pandas", name=name)


def _fail(message: str, code: int) -> NoReturn:
    say(f"fmstream: {message}")
    if "--json" in sys.argv:
        with contextlib.suppress(OSError):
            print(json.dumps({"error": message, "exit_code": code}))
    flush_or_drop_output()
    sys.exit(code)


def main() -> None:
    occupy_closed_streams()
    # Nothing here uses BLAS, whose idle threads would spin on the cores that do the work.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    sys.meta_path.insert(0, _WithoutPandas())
    gc.set_threshold(200_000)  # Imports make many objects and no garbage.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    log.addHandler(LogLines())
    log.setLevel(logging.INFO)
    try:
        app(prog_name="fmstream")
    except FmstreamError as error:
        _fail(str(error), error.exit_code)
    except MemoryError:
        _fail("Out of memory. Lower --memory, --rank or --threads.", TooLargeError.exit_code)
    except KeyboardInterrupt:
        _fail("Interrupted.", StoppedError.exit_code)
    except OSError as error:
        _fail(
            f"{error.filename or 'Cannot go on'}: {error.strerror or error}.",
            FmstreamError.exit_code,
        )
    finally:
        gc.freeze()  # Spares the collections at exit, which take a tenth of a small job.
