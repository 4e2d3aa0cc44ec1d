"""Debian's own verbs;ofi_rxm carries Open MPI on softhca, which tools/mpi-compare relies on.

No daemon runs, so nothing can go through the xrcm provider.
"""

import pytest

XRC_BY_HAND = {"FI_OFI_RXM_USE_SRX": 1, "FI_VERBS_PREFER_XRC": 1}
# In libfabric 1.17, a matched probe goes wrong for a message that rxm has cut into segments.
NO_SEGMENTS = {"FI_OFI_RXM_SAR_LIMIT": 16384}
# Over XRC, libfabric opens a receive QP again for each connection that shares it, and MPI_Finalize
# destroys those handles.
MLX5_CRASH = "whose handle came from ibv_open_qp"


@pytest.fixture
def bare_cluster(start_cluster):
    return lambda **options: start_cluster(2, no_daemons=True, no_memlock_limit=True, **options)


@pytest.fixture(scope="module")
def checks(debian_mpi):
    return debian_mpi.compile("checks")


def counts_after_a_token(job, cluster, **counts):
    """The token has gone round the ranks, and the devices then hold these objects."""
    job.expect("token is back")
    cluster.wait_for_objects(**counts)


@pytest.mark.parametrize("provider, link", [
    ("rxm", "ib"), ("rxm-xrc", "roce"),
    pytest.param("rxm", "roce", marks=pytest.mark.full),
    pytest.param("rxm-xrc", "ib", marks=pytest.mark.full)])
def test_it_passes_the_checks_of_mpi(bare_cluster, debian_mpi, checks, provider, link):
    cluster = bare_cluster(link=link)
    names = ["ordering", "wildcards", "probes", "modes", "collectives", "one-sided"]
    job = debian_mpi.spawn(cluster, checks, *names, provider=provider, env=NO_SEGMENTS)
    job.wait(check=provider == "rxm")
    assert (MLX5_CRASH in job.stderr) == (provider == "rxm-xrc"), job.describe()
    assert job.stdout.splitlines() == [f"{name} ok" for name in names]
    assert all(node["delivered_bytes"] > 1 << 20 for node in cluster.status().values())
    cluster.wait_until_empty()


@pytest.mark.parametrize("how", [
    pytest.param({"provider": "rxm", "env": {"FI_PROVIDER": "xrcm", **XRC_BY_HAND}}, id="the flag"),
    pytest.param({"env": {"FI_PROVIDER": "verbs"}}, id="FI_PROVIDER"),
])
def test_over_rc_each_pair_of_ranks_that_talk_has_two_qps(bare_cluster, debian_mpi, checks, how):
    cluster = bare_cluster(rails=2)
    job = debian_mpi.spawn(cluster, checks, "token", ranks_per_node=2, **how)
    counts_after_a_token(job, cluster, rc_qps=8, send_qps=0, recv_qps=0, domains=0)
    job.wait(check=True)
    cluster.wait_until_empty()


def test_over_xrc_each_direction_has_a_pair_of_qps(bare_cluster, debian_mpi, checks):
    cluster = bare_cluster()
    job = debian_mpi.spawn(cluster, checks, "token", env={
        "OMPI_MCA_mtl_ofi_provider_include": "verbs;ofi_rxm", **XRC_BY_HAND})
    counts_after_a_token(job, cluster, rc_qps=0, send_qps=2, recv_qps=2, srqs=2, domains=2)
    job.wait(check=True)
    cluster.wait_until_empty()


def test_over_xrc_a_nodes_ranks_share_receive_qps_and_closing_them_aborts_as_on_mlx5(
        bare_cluster, debian_mpi, checks):
    cluster = bare_cluster()
    job = debian_mpi.spawn(cluster, checks, "flood", "collectives", "token", provider="rxm-xrc",
                           ranks_per_node=3)
    # Each of the 6 ranks has one QP to each node, however many ranks it talks to there.
    counts_after_a_token(job, cluster, rc_qps=0, send_qps=12, recv_qps=12, srqs=6, domains=2)
    assert job.wait() != 0
    assert MLX5_CRASH in job.stderr
    cluster.wait_until_empty()


def test_a_job_that_cannot_pin_its_buffers_is_told_of_the_flag(start_cluster, debian_mpi, checks):
    job = debian_mpi.spawn(start_cluster(2, no_daemons=True), checks, "token", provider="rxm")
    assert job.wait() != 0
    assert "--no-memlock-limit" in job.stderr
