"""A libfabric client and server on two nodes, which know only a node's name and a service."""

import pytest
from harness import SHORT_TIMEOUT_MS

pytestmark = pytest.mark.in_flight


def start(cluster, node, *arguments, **env):
    process = cluster.spawn(node, "provider_echo", "7471", *arguments,
                            env={"FI_PROVIDER": "xrcm", **env})
    assert process.readline() == "ready"
    return process


def ask(client, text):
    client.send(text)
    return client.readline()


def finish(cluster, client, server):
    assert ask(client, "quit") == "server: quit"
    client.close_stdin()
    client.wait(check=True)
    server.wait(check=True)
    cluster.wait_until_empty()


@pytest.mark.asan
def test_clients_may_start_before_or_after_their_server(cluster):
    early = start(cluster, "n0", "n1")
    early.send("anyone there?")
    server = start(cluster, "n1")
    assert early.readline() == "server: anyone there?"
    late = start(cluster, "n1", "localhost")
    assert ask(late, "hello") == "server: hello"
    late.close_stdin()
    late.wait(check=True)
    finish(cluster, early, server)


def test_a_client_reaches_a_server_that_was_killed_and_restarted(cluster):
    server, client = start(cluster, "n1"), start(cluster, "n0", "n1")
    assert ask(client, "first life") == "server: first life"
    server.kill()
    server.wait()
    for _ in range(2):
        assert ask(client, "nobody").startswith("error: cannot reach xrcm://n1:7471: ")
    server = start(cluster, "n1")
    assert ask(client, "second life") == "server: second life"
    finish(cluster, client, server)


def test_a_client_waits_for_its_server_only_until_the_timeout(cluster):
    client = start(cluster, "n0", "n1", FI_XRCM_TIMEOUT_MS=SHORT_TIMEOUT_MS)
    answer = ask(client, "too early")
    assert answer.startswith("error: cannot reach xrcm://n1:7471: no endpoint has that service")
    finish(cluster, client, start(cluster, "n1"))
