"""What jobs cost the subnet manager."""

from harness import Rank


def queries_of_a_job(cluster):
    before = cluster.status("n0")["route_queries"]
    ranks = [Rank(cluster, node, rank) for rank, node in enumerate(["n0", "n0", "n1"])]
    for sender in ranks[:2]:
        sender.send(sender.reach(ranks[2]), "hello")
    queries = cluster.status("n0")["route_queries"] - before
    for rank in ranks:
        rank.kill()
    cluster.wait_until_empty()
    return queries


def test_a_route_is_kept_between_jobs_until_the_fabric_changes(start_cluster):
    cluster = start_cluster(2)
    assert [queries_of_a_job(cluster) for _ in range(2)] == [1, 0]

    # No job is there to see these, and n0 ends up with the address that it had.
    for faults in (["port-down", "port-up"], ["remove-device", "add-device"]):
        for fault in faults:
            cluster.fault(fault, "n0")
        cluster.run("n0", "xrcctl", "node", "check")
        assert [queries_of_a_job(cluster) for _ in range(2)] == [1, 0], faults

    cluster.fault("change-address", "n1")
    assert [queries_of_a_job(cluster) for _ in range(2)] == [1, 0]
