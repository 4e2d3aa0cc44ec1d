"""Waiting for a condition."""

import time

# Seconds. Only a failing test waits this long, so it allows for a heavily loaded machine.
DEADLINE = 120
# For a timeout that a test lets run out, but that also covers steps which must succeed, such as an
# open. It allows for a daemon that is built with ASan and is stalled for a few seconds.
SHORT_TIMEOUT_MS = 4000


def wait_until(condition, what="the condition", timeout=DEADLINE):
    """Returns the first true value of condition().

    `what` is for the failure's message: a string, or a function that describes the state.
    """
    deadline = time.monotonic() + timeout
    pause = 0.005
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s for {what() if callable(what) else what}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.2)
    return value
