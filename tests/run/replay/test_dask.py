import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from hitfinder.run.replay import run_replay
from tools.faults import harness

distributed = pytest.importorskip("distributed")


pytestmark = pytest.mark.slow


def test_a_killed_dask_worker_changes_no_row(run_file, reference_directory, tmp_path):
    directory = tmp_path / "out"
    cluster = distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, memory_limit=0
    )
    with cluster, cluster.get_client() as client, ThreadPoolExecutor(1) as pool:
        worker_pids = client.run(os.getpid)
        replay = pool.submit(run_replay, [run_file], directory, scheduler=cluster.scheduler_address)

        def find_open_file():
            assert not replay.done(), replay.result()
            return next(directory.glob(".hitfinder/staging/*.part"), None)

        harness.wait_until(find_open_file, "a staged file")
        os.kill(next(iter(worker_pids.values())), signal.SIGKILL)
        assert replay.result().complete
    harness.audit_output(directory)
    assert harness.read_verdicts(directory) == harness.read_verdicts(reference_directory)
    assert not (directory / ".hitfinder/staging").exists()
