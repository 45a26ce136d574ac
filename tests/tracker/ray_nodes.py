"""A Ray cluster of two CPU nodes on loopback, as a program.

It prints its address, kills the second node when it reads a line, and ends with its input.
"""

import os
import sys

from perftrack.commands.sweep.cluster import disable_api_server, import_ray

# A dead node refuses the connection at once, so frequent checks do not endanger a slow one.
QUICK_TO_NOTICE = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 200}


def main():
    import_ray(loopback=True)
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        disable_api_server()
        os.environ["NODE"] = "survivor"
        cluster.add_node(include_dashboard=False, resources={"TPU": 0}, _system_config=QUICK_TO_NOTICE)
        os.environ["NODE"] = "doomed"
        doomed = cluster.add_node(resources={"TPU": 0})
        print("address", cluster.address, flush=True)
        if sys.stdin.readline():
            cluster.remove_node(doomed, allow_graceful=False)
        sys.stdin.read()
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    main()
