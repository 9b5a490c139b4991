"""Auto Scaling cannot launch a host, and the deployed tick says so."""

QUOTA = "You have requested more vCPU capacity than your current vCPU limit of 8 allows."


def test_status_says_why_auto_scaling_cannot_launch_a_host(two_hosts):
    with two_hosts.cloud.failing_launches(QUOTA):
        two_hosts.drain(two_hosts.hosts[0].id)
        two_hosts.ticking_until(lambda: two_hosts.store.launches.read().failures)
        assert QUOTA in two_hosts.stack.sandyard("status").stdout
    two_hosts.settle()
    two_hosts.ticking_until(lambda: not two_hosts.store.launches.read().failures)
