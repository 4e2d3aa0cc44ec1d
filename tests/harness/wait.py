"""Waiting for a condition."""

import time

# Seconds. Only a failing test waits this long, so it allows for a heavily loaded machine.
DEADLINE = 120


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
