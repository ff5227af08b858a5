"""Search for an image classifier on a running Ray cluster, with the built-in training loop.

    ray job submit --working-dir . -- python examples/cluster_job.py /mnt/shared/results cifar10 0.25 400 20 600

This command runs 400 trials with a quarter of a GPU each. Most trials train for 20 epochs, and the scheduler
promotes the most promising architectures to 600 epochs. After an interruption, submit it again to resume.
"""

import argparse

import ray
from ray import tune

from divnas_tune import DiverseMBestSearcher, DiversePromotionScheduler, trainable

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("storage_path", help="a directory or URI that every node can write to")
parser.add_argument("dataset", help="any value of --dataset that divnas search accepts")
parser.add_argument("gpus_per_trial", type=float, help="may be a fraction, or 0")
parser.add_argument("trial_count", type=int)
parser.add_argument("steps", type=int, nargs="+", help="the epochs of each rung, in ascending order")
arguments = parser.parse_args()

ray.init(address="auto")
searcher = DiverseMBestSearcher()
tune.run(
    trainable(arguments.dataset),
    search_alg=searcher,
    scheduler=DiversePromotionScheduler(steps=arguments.steps),
    metric="accuracy",
    mode="max",
    num_samples=arguments.trial_count,
    resources_per_trial={"cpu": 2, "gpu": arguments.gpus_per_trial},
    storage_path=arguments.storage_path,
    name="divnas",
    resume="AUTO",
    raise_on_failed_trial=False,
    verbose=0,
)
# A cell is the small graph of operations that the network repeats. It identifies the architecture.
print("Best:", searcher.best.cell, searcher.best.checkpoint)
