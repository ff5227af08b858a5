"""A cluster of several nodes on loopback."""

import sys

import pytest
import ray
from ray import tune
from ray.cluster_utils import Cluster

from divnas_tune import DiverseMBestSearcher, DiversePromotionScheduler, trainable
from divnas_tune.integration.ray.local_ray import apply_offline_settings
from divnas_tune.utils.environment import override_environment
from search_spaces import PNASSpace

NODE_OPTIONS = {"node_ip_address": "127.0.0.1", "object_store_memory": 100 * 2**20}


class ReplaceNodeCallback(tune.Callback):
    """Adds a worker node to `cluster`, and replaces it when the first trial reaches step 4."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.original_node = cluster.add_node(num_cpus=1, **NODE_OPTIONS)
        self.is_replaced = False

    def on_trial_result(self, iteration, trials, trial, result, **info):
        if result["step"] == 4 and not self.is_replaced:
            self.cluster.remove_node(self.original_node, allow_graceful=False)
            self.cluster.add_node(num_cpus=1, **NODE_OPTIONS)
            self.is_replaced = True


@pytest.mark.skipif(sys.platform != "linux", reason="Ray clusters need Linux")
def test_a_trial_on_a_lost_node_resumes_from_its_checkpoint_on_a_new_node(tmp_path):
    searcher = DiverseMBestSearcher(PNASSpace(max_blocks=2))
    with (
        apply_offline_settings() as startup_variables,
        override_environment({**startup_variables, "DIVNAS_CHECKPOINT_SECONDS": "0"}),
    ):
        cluster = Cluster(
            initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False, **NODE_OPTIONS}
        )
        try:
            callback = ReplaceNodeCallback(cluster)
            ray.init(address=cluster.address, _node_ip_address="127.0.0.1")
            analysis = tune.run(
                trainable("digits"),
                search_alg=searcher,
                scheduler=DiversePromotionScheduler(steps=(1, 8)),
                metric="accuracy",
                mode="max",
                num_samples=5,
                callbacks=[callback],
                storage_path=str(tmp_path),
                raise_on_failed_trial=False,
                verbose=0,
            )
        finally:
            ray.shutdown()
            cluster.shutdown()
    lost_trial, retried_trial = analysis.trials[-2:]
    assert lost_trial.status == "ERROR"
    assert retried_trial.status == "TERMINATED"
    assert retried_trial.config == lost_trial.config
    assert retried_trial.last_result["step"] == 8
    assert retried_trial.last_result["training_iteration"] <= 4
    assert [result.error for result in searcher.results] == [None] * 5
    assert searcher.best.steps == 8
