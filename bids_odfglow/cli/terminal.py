"""What both commands share: the log, and how a run ends."""

import logging
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from bids_odfglow.errors import OdfGlowError
from bids_odfglow.io.files import explain

log = logging.getLogger("bids_odfglow")


class _Terminated(BaseException):
    """Leaving by an exception lets workers save their checkpoints and half-written files go."""


def run_command(command: Callable[[], int]) -> int:
    """The command's exit status. Whatever a user can mend is printed as one line."""
    log.handlers = [logging.StreamHandler(sys.stderr)]
    log.setLevel(logging.INFO)
    log.propagate = False
    previous = signal.signal(signal.SIGTERM, _terminate)
    try:
        return command()
    except (OdfGlowError, OSError) as error:
        log.error("error: %s", explain(error))
        return 1
    except (KeyboardInterrupt, _Terminated) as interruption:
        log.error("Interrupted. The same command goes on from where this one stopped.")
        return 128 + (signal.SIGTERM if isinstance(interruption, _Terminated) else signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, previous)


def _terminate(*_: object) -> NoReturn:
    # A scheduler and a container may each pass the signal on, and the second must not cut it short.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise _Terminated
