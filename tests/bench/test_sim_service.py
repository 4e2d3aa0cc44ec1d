"""xrcm-sim as a service manager and a control network, seen by a stand-in for the daemon."""

import json
import os
import pathlib
import select
import shutil
import signal
import socket
import threading
import tomllib

import pytest
from harness import DEADLINE, wait_until


@pytest.fixture
def start(start_cluster, tree):
    program = shutil.copy(pathlib.Path(__file__).with_name("fake_daemon.py"), tree.root)

    def start(nodes=1, **options):
        return start_cluster(nodes, xrcmd=program, plaintext=True, **options)
    return start


def call(cluster, *request):
    caller = socket.socket(socket.AF_UNIX)
    caller.settimeout(DEADLINE)
    with caller:
        caller.connect(cluster.socket("n0"))
        caller.sendall(json.dumps(request).encode() + b"\n")
        return caller.makefile()


def ask(cluster, *request):
    with call(cluster, *request) as reply:
        return json.loads(reply.readline())


def config_of(cluster, node):
    return tomllib.loads(pathlib.Path(cluster.status(node)["config"]).read_text())


def dial(cluster, source, target):
    host, port = config_of(cluster, source)["peers"]["addresses"][target].split(":")
    return socket.create_connection((host, int(port)), timeout=DEADLINE)


def echoes(stream):
    stream.sendall(b"x")
    return stream.recv(1) == b"x"


def test_parked_descriptors_return_under_their_names_in_another_order(start):
    cluster = start()
    names = [f"domain-{index}" for index in range(12)]
    for name in names:
        ask(cluster, "park", name)
    cluster.signal_daemon("n0", signal.SIGKILL)
    cluster.wait_for_daemon("n0", starts=2)

    passed = ask(cluster, "names")
    assert sorted(passed) == sorted(names + ["grpc", "handover"])
    assert [name for name in passed if name in names] not in (names, names[::-1])
    assert [ask(cluster, "read", name) for name in names] == names


def test_the_store_follows_the_rules_of_systemd(start):
    cluster = start(store_size=4)
    assert ask(cluster, "getenv", "FDSTORE") == "4"
    ask(cluster, "park", "twice", 2)
    ask(cluster, "park", "bad:name")
    ask(cluster, "park-broken-pipe", "polled", "")
    wait_until(lambda: cluster.status("n0")["stored"] == ["twice", "stored"])
    ask(cluster, "park-broken-pipe", "unpolled", "FDPOLL=0")
    ask(cluster, "park", "twice")
    ask(cluster, "park", "overflow")
    assert cluster.status("n0")["stored"] == ["twice", "stored", "unpolled", "twice"]

    ask(cluster, "notify", "FDSTOREREMOVE=1\nFDNAME=twice")
    assert cluster.status("n0")["stored"] == ["stored", "unpolled"]


def test_without_a_store_nothing_is_kept(start):
    cluster = start(store_size=0)
    ask(cluster, "park", "lost")
    assert ask(cluster, "getenv", "FDSTORE") is None
    assert cluster.status("n0")["stored"] == []


def test_callers_wait_for_a_stopped_daemon_unless_its_sockets_are_closed(start):
    cluster = start()
    ask(cluster, "park", "kept")
    cluster.fault("stop-daemon", "n0")
    assert cluster.daemon_pid("n0") is None
    with call(cluster, "read", "kept") as reply:
        cluster.fault("start-daemon", "n0")
        assert reply.readline() == '"kept"\n'

    cluster.fault("stop-daemon", "n0", empty_store=True, close_sockets=True)
    with pytest.raises(ConnectionRefusedError):
        ask(cluster, "names")
    cluster.fault("start-daemon", "n0")
    assert sorted(ask(cluster, "names")) == ["grpc", "handover"]


def test_an_environment_holds_for_the_next_starts_only(start):
    cluster = start(daemon_env={"ALWAYS": "a=b"})
    cluster.fault("kill-daemon", "n0", env={"FAIL": "kill"}, starts=4)
    status = cluster.status("n0")
    assert (status["state"], status["starts"], status["crashes"]) == ("running", 6, 0)
    assert ask(cluster, "getenv", "ALWAYS") == "a=b"


def test_a_daemon_that_cannot_start_is_reported_with_its_log(start):
    with pytest.raises(AssertionError, match="(?s)n0 does not start.*cannot go on"):
        start(daemon_env={"FAIL": "exit"})


def test_the_watchdog_aborts_a_silent_daemon_and_the_harness_notices(start):
    cluster = start(watchdog_ms=200)
    wait_until(lambda: cluster.status("n0")["crashes"] > 0)
    with pytest.raises(AssertionError, match="killed by SIGABRT"):
        cluster.close()


def test_reboot_loses_the_nodes_processes_store_and_runtime_directory(start):
    cluster = start(2)
    ask(cluster, "park", "lost")
    state = pathlib.Path(cluster.status("n0")["runtime_dir"], "state")
    state.mkdir()
    script = "setsid sleep 1000 & echo $!; exec sleep 1000"
    victim, neighbour = (cluster.spawn(node, "sh", "-c", script) for node in cluster.nodes)
    detached = os.pidfd_open(int(victim.readline()))
    neighbour.readline()

    cluster.fault("reboot", "n0")
    assert (victim.returncode, neighbour.returncode) == (-signal.SIGKILL, None)
    with open(detached) as process:
        assert select.select([process], [], [], 0)[0]
    assert sorted(ask(cluster, "names")) == ["grpc", "handover"]
    assert not state.exists()
    assert cluster.status("n1")["starts"] == 1


def test_a_partition_holds_bytes_back_until_it_heals(start):
    cluster = start(3)
    with dial(cluster, "n0", "n1") as inbound, dial(cluster, "n0", "n2") as bystander:
        assert echoes(inbound)
        cluster.fault("partition", "n1")
        with dial(cluster, "n1", "n2") as outbound:
            for stream in inbound, outbound:
                stream.sendall(b"held")
            assert echoes(bystander)
            assert select.select([inbound, outbound], [], [], 0.2)[0] == []
            cluster.fault("heal", "n1")
            assert inbound.recv(4) == outbound.recv(4) == b"held"


def test_streams_can_be_reset_once_or_for_a_whole_partition(start):
    cluster = start(2)
    with dial(cluster, "n0", "n1") as stream:
        assert echoes(stream)
        cluster.fault("break-streams", "n0")
        with pytest.raises(ConnectionResetError):
            stream.recv(1)
    cluster.fault("partition", "n1", reset=True)
    with pytest.raises(ConnectionResetError), dial(cluster, "n0", "n1") as stream:
        stream.recv(1)
    cluster.fault("heal", "n1")
    with dial(cluster, "n0", "n1") as stream:
        assert echoes(stream)


def test_a_relay_keeps_every_byte_under_back_pressure(start):
    data = os.urandom(24 << 20)
    with dial(start(2), "n0", "n1") as stream, stream.makefile("rb") as echoed:
        threading.Thread(target=stream.sendall, args=[data], daemon=True).start()
        assert echoed.read(len(data)) == data


def test_extra_configuration_is_merged_key_by_key(start):
    extra = "\ufeff[peers]\r\nport = 9\r\n[limits]\r\nqps_per_user = 5\r\n"
    cluster = start(2, config={"n1": extra})
    config = config_of(cluster, "n1")
    assert config["limits"] == {"qps_per_user": 5}
    assert (config["peers"]["port"], config["peers"]["nodes"]) == (9, "n[0-1]")
    assert "limits" not in config_of(cluster, "n0")
    with pytest.raises(AssertionError, match=r"extra\.toml:2: "):
        start(config="[limits]\nqps_per_user = = 5")


@pytest.mark.root
def test_other_users_can_use_roots_cluster_but_not_set_a_daemons_environment(start):
    cluster = start(daemon_uid=61001)
    assert ask(cluster, "uid") == 61001
    assert cluster.run("n0", "id", "-u", uid=61002).stdout == "61002\n"
    cluster.sim("fault", "kill-daemon", "n0", uid=61002)
    refused = cluster.sim("fault", "daemon-env", "n0", "--env", "A=b", uid=61002, check=False)
    assert refused.returncode == 1
    assert "only the user who started the cluster" in refused.stderr
