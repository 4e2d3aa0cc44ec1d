"""A daemon finds out when systemd drops what it parks, which systemd does without a word."""

import pytest


def store_fault(site):
    """The check's complaint, or None. `restartable` must agree with it."""
    checked = site.run("n0", "xrcctl", "node", "check", check=False)
    assert site.json("n0", "node", "show")["restartable"] == (checked.returncode == 0)
    if checked.returncode == 0:
        return None
    assert checked.stderr.startswith("xrcctl: store: "), checked.describe()
    return checked.stderr


def end(site, client):
    client.detach()
    site.wait_until(lambda: site.json("n0", "node", "show")["restartable"], "the drop to be gone")


@pytest.mark.asan
def test_a_store_that_is_smaller_than_the_daemon_was_told_is_noticed(start_site):
    site = start_site(1, store_size=5, daemon_env={"FDSTORE": 4096})
    for name in ("a", "b"):
        site.attach("n0", name)
    assert store_fault(site) is None
    assert len(site.status("n0")["stored"]) == 4

    dropped = site.attach("n0", "c")
    assert "FileDescriptorStoreMax" in store_fault(site)
    dropped.create_qp()
    end(site, dropped)
    assert store_fault(site) is None
    assert len(site.status("n0")["stored"]) == 4


def test_a_refusal_of_the_device_is_noticed_before_any_job_and_so_is_its_remedy(start_site):
    site = start_site(1)
    site.fault("refuse-parking", "n0")
    site.fault("restart-daemon", "n0")
    assert not site.json("n0", "node", "show")["restartable"]
    assert "SELinux" in store_fault(site)
    assert site.log("n0").count("systemd drops") == 1

    site.fault("accept-parking", "n0")
    assert store_fault(site) is None
    assert site.status("n0")["stored"] == []
    site.attach("n0", "job").create_qp()
    site.fault("kill-daemon", "n0")
    assert [qp["adopted"] for qp in site.show("n0", "qp")] == [True]
    assert store_fault(site) is None


def test_a_node_is_not_restartable_while_a_domain_that_was_dropped_lasts(start_site):
    site = start_site(1)
    site.fault("refuse-parking", "n0")
    dropped = site.attach("n0", "dropped")
    site.fault("accept-parking", "n0")
    site.attach("n0", "kept")
    assert "SELinux" in store_fault(site)
    end(site, dropped)
    assert store_fault(site) is None


def test_a_daemon_without_a_store_is_healthy_and_not_restartable(start_site):
    site = start_site(1, store_size=0)
    assert "a restart loses every domain" in site.ctl("n0", "node", "check").stdout
    assert not site.json("n0", "node", "show")["restartable"]
