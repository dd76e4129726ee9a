import logging

import pytest
import ray
from ray.cluster_utils import Cluster

import ingest
from ingest.sources.wrappers.selection import Selection
from tests.support.helpers import SMALL, epoch_of, ranks

pytestmark = pytest.mark.slow


@pytest.fixture
def cluster(no_ray):
    """A head without CPUs, a CPU node and a node with a logical GPU."""
    cluster = Cluster(
        initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False}
    )
    try:
        cluster.cpu_node = cluster.add_node(num_cpus=1)
        cluster.gpu_node = cluster.add_node(num_cpus=1, num_gpus=1)
        ray.init(cluster.address, logging_level=logging.ERROR)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


def test_reading_keeps_off_gpu_nodes_until_no_other_is_left(source, cluster, ray_executor):
    class Traced(Selection):
        def reader_for(self, draw):
            read = super().reader_for(draw)

            def traced(ticket):
                node = ray.get_runtime_context().get_node_id()
                return read(ticket).append_column("read_on", [[node] * len(ticket)])

            return traced

    traced = ingest.Source(Traced(source.catalog, range(len(source))))
    pool = ingest.Pool("dali", device="cpu", gpus_per_worker=0.5)
    with ranks(1, traced, SMALL, batch_size=10, pool=pool) as (loader,):
        expected = [epoch_of([loader]) for _ in range(15)]
        assert {node for batch in loader for node in batch["read_on"]} == {cluster.cpu_node.node_id}
        loader.set_epoch(0)
        next(iter(loader))
        cluster.remove_node(cluster.cpu_node)
        assert [epoch_of([loader]) for _ in range(15)] == expected
        assert {node for batch in loader for node in batch["read_on"]} == {cluster.gpu_node.node_id}


def test_a_node_without_the_core_is_refused(source, cluster, ray_executor, monkeypatch):
    cluster.remove_node(cluster.cpu_node)
    with monkeypatch.context() as patch:
        patch.setenv("INGEST_CORE", "0")
        cluster.add_node(num_cpus=1)
    with (
        pytest.raises(ingest.ClusterError, match=r"worker on .* does not \(INGEST_CORE=0"),
        ingest.Loader(source, SMALL, batch_size=4, steps_per_epoch=2000) as loader,
    ):
        for _ in loader:
            pass
