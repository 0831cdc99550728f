"""A Ray cluster of two nodes on loopback.

The nodes are children of this module, run as a script. It prints the cluster's address, kills one node for each line
on stdin, and shuts the cluster down at EOF.
"""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

NO_EXTERNAL_REQUESTS_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # or the head node reports that usage statistics are disabled
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps Ray on loopback
}
NODE_OPTIONS = {"node_ip_address": "127.0.0.1", "num_cpus": 1, "object_store_memory": 80 * 2**20}
# Detects a dead node in about 2 s.
HEALTH_CHECK_CONFIG = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 4,
}
SHUTDOWN_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class RayCluster:
    process: subprocess.Popen
    home_directory: Path
    client_env: dict[str, str]

    def kill_node(self):
        """Kill the worker node on the first call, and the head node on the second."""
        print(file=self.process.stdin, flush=True)

    def list_log_files(self):
        return [path for path in self.home_directory.glob("ray/session_latest/logs/*") if path.is_file()]


@contextmanager
def run_ray_cluster(node_env):
    """Yield a `RayCluster` whose nodes have the additional environment variables `node_env`."""
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        # Without this file, the head node queries the cloud metadata service.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        common_env = {"HOME": home, "RAY_TMPDIR": home, "RAY_AUTH_MODE": "token"}
        process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            env=os.environ | common_env | NO_EXTERNAL_REQUESTS_ENV | node_env,
            cwd=home,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        try:
            address = process.stdout.readline().strip()
            assert address, "the Ray cluster did not start"
            yield RayCluster(process, Path(home), common_env | {"RAY_ADDRESS": address})
        finally:
            try:
                process.communicate(timeout=SHUTDOWN_TIMEOUT_SECONDS)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def _run_nodes():
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        head_node = cluster.add_node(
            **NODE_OPTIONS, include_dashboard=False, no_monitor=True, _system_config=HEALTH_CHECK_CONFIG
        )
        worker_node = cluster.add_node(**NODE_OPTIONS)
        print(cluster.address, flush=True)
        for node, _ in zip((worker_node, head_node), sys.stdin, strict=False):
            cluster.remove_node(node, allow_graceful=False)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    _run_nodes()
