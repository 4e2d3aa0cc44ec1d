"""Certificates from a site's own authority, which has a root and an intermediate."""

import calendar

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import rsa

from certificates import issue, make_authority

EXPIRY = "xrcm_certificate_expiry_timestamp_seconds"


def pem_of(*authorities):
    return b"".join((authority / "ca.crt").read_bytes() for authority in authorities)


def end_of(pem):
    return calendar.timegm(x509.load_pem_x509_certificate(pem).not_valid_after.timetuple())


def install(site, issuer, trusted, sent=(), days=400.5):
    """`trusted` go into tls.ca, and `sent` behind each node's certificate."""
    (site.tls / "ca.crt").write_bytes(pem_of(*trusted))
    for node in site.nodes:
        own = issue(issuer, node, days=(-1, days))
        own._replace(certificate=own.certificate + pem_of(*sent)).install(site.tls, node)


def certificate_check(site, status=0):
    rows = site.table("n0", "node", "check", status=status)
    return next(row["DETAIL"] for row in rows if row["CHECK"] == "certificate")


@pytest.mark.asan
def test_the_check_and_the_metric_give_the_earliest_expiry_of_the_chain(start_site):
    site = start_site(1)
    root = make_authority(site.scratch / "root", "Root", 900.5)
    brief = make_authority(site.scratch / "brief", "Issuing", 3.5, root)
    renewed = make_authority(site.scratch / "renewed", "Issuing", 200.5, root, renews=brief)
    old_root = make_authority(site.scratch / "old_root", "Old root", 7.5)
    lasting = make_authority(site.scratch / "lasting", "Lasting", 800.5, old_root)

    for issuer, trusted, sent, first, words in [
            (brief, [root], [brief], brief, '3 more days, until the authority "CN=Issuing" exp'),
            (brief, [root, brief], [], brief, '3 more days, until the authority "CN=Issuing" exp'),
            (lasting, [old_root], [lasting], old_root, '7 more days, until the authority "CN=Old'),
            # Neither an authority that is not in the chain counts, nor one that has been renewed.
            (root, [old_root, root], [], None, "400 more days"),
            (brief, [root, brief, renewed], [], renewed, "200 more days, until")]:
        install(site, issuer, trusted, sent)
        assert "reloaded" in site.reload("n0")
        assert f"is valid for {words}" in certificate_check(site)
        expiring = pem_of(first) if first else (site.tls / "n0.crt").read_bytes()
        assert site.metrics("n0")[EXPIRY] == end_of(expiring)


def test_the_check_passes_exactly_when_the_handshake_does(site):
    root = make_authority(site.scratch / "root", "Root", 900)
    issuing = make_authority(site.scratch / "issuing", "Issuing", 500, root)
    sibling = make_authority(site.scratch / "sibling", "Sibling", 500, root)
    expired = make_authority(site.scratch / "expired", "Expired", -1, root)

    for issuer, trusted, sent, failure in [
            (issuing, [issuing], [], None),
            (issuing, [root], [issuing], None),
            (issuing, [root], [], "unable to get local issuer"),
            (issuing, [sibling], [issuing], "unable to get local issuer"),
            (expired, [root], [expired], 'has expired (the authority "CN=Expired")'),
            (expired, [expired], [], 'has expired (the authority "CN=Expired")')]:
        install(site, issuer, trusted, sent)
        # A reload would refuse the bad ones.
        for node in site.nodes:
            site.fault("restart-daemon", node)
        status = 1 if failure else 0
        assert site.ping("n0", "n1", status=status)[0] == ("control" if failure else "fabric")
        assert (failure or "400 more days") in certificate_check(site, status)


def test_a_key_that_is_too_weak_for_a_handshake_is_not_loaded(site):
    issue(site.tls, "n0", key=rsa.generate_private_key(65537, 512)).install(site.tls, "n0")
    assert "key too weak" in site.reload("n0")
    site.ping("n0", "n1")
