"""What both commands share: the log, and how a run ends."""

import logging
import signal
import sys
from collections.abc import Callable

from bids_odfglow.errors import OdfGlowError

log = logging.getLogger("bids_odfglow")


def run_command(command: Callable[[], int]) -> int:
    """The command's exit status. Whatever a user can mend is printed as one line."""
    log.handlers = [logging.StreamHandler(sys.stderr)]
    log.setLevel(logging.INFO)
    log.propagate = False
    # Leaving by an exception lets workers save their checkpoints and half-written files go.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        return command()
    except (OdfGlowError, OSError) as error:
        log.error("error: %s", error)
        return 1
    except KeyboardInterrupt:
        log.error("Interrupted. The same command goes on from where this one stopped.")
        return 128 + signal.SIGINT
    finally:
        signal.signal(signal.SIGTERM, previous)
