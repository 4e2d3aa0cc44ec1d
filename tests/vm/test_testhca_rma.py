"""The provider's reads, writes and keys on testhca, where Linux itself checks each registration."""

import pytest

from guest import DEADLINE

pytestmark = pytest.mark.xdist_group("vm")

CASES = ["WritesAndReadsEverySizeAndNothingBeyond", "AWrongKeyRangeOrRightFailsOnlyThatOperation",
         "TheKeyOfAClosedRegionDoesNotReachTheNextOne"]


def run(nodes, case):
    """Gives the bytes that the device carried."""
    before = nodes.delivered_bytes()[0]
    test = nodes.spawn("n0", "provider_test", f"--gtest_filter=OneSided/Rma.{case}/0",
                       env={"FI_XRCM_SHM": 0, "FI_PROVIDER": "xrcm"})
    test.wait(DEADLINE, check=True)
    assert "PASSED  ] 1 test" in test.stdout
    return nodes.delivered_bytes()[0] - before


def test_reads_and_writes_are_the_adapters_own(nodes):
    payload = 2 * (1 + 120 + 121 + 193 + 16384 + 16385 + 299_992)
    # Served pieces would each add a request and a reply, of 104 bytes together.
    assert payload < run(nodes, CASES[0]) < payload + 1000


@pytest.mark.full
@pytest.mark.parametrize("case", CASES[1:])
def test_the_adapter_refuses_wrong_keys(nodes, case):
    assert run(nodes, case) > 0
