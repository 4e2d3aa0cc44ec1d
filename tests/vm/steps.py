"""Steps that several of the guest's tests share."""

import re

# The guest's dpkg knows nothing of the libraries that it borrows from the host.
DPKG = "dpkg --force-depends --no-triggers"


def outcomes(output):
    """Each test in the output of a GoogleTest program, with OK, FAILED or SKIPPED."""
    found = re.findall(r"^\[ +(OK|FAILED|SKIPPED) +\] (\S+?),? .*ms\)$", output, re.MULTILINE)
    return {name: outcome for outcome, name in found}


def assert_on_libmlx5(guest, pid):
    maps = guest.run(f"cat /proc/{pid}/maps")
    assert "/libmlx5.so" in maps and "/dev/infiniband/uverbs" in maps and "softhca" not in maps


def assert_ordinary(guest, pid):
    """The process has no privilege, and Debian's default limit on locked memory."""
    facts = guest.run(f"cat /proc/{pid}/status /proc/{pid}/limits")
    for pattern in (r"^Uid:(\s+65534){4}$", r"^CapEff:\s+0+$",
                    r"locked memory\s+8388608\s+8388608"):
        assert re.search(pattern, facts, re.MULTILINE), facts
