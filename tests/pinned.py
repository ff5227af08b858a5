"""Seeded searches and network layouts whose outputs are recorded in `data/pinned.json`."""

import zlib
from collections import deque

import numpy as np
import torch
from torch import nn

from divnas_tune import Search
from search_spaces import (
    Choice,
    ConfigSpace,
    ModelSpace,
    NB101Space,
    NB201Space,
    Normal,
    Number,
    PNASSpace,
    Pool,
    build_network,
)

JOB_COUNT = 24
NB201_CELL = "|nor_conv_3x3~0|+|avg_pool_3x3~0|nor_conv_1x1~1|+|skip_connect~0|nor_conv_3x3~1|none~2|"
PNAS_CELL = "sep3(0)+max(1)|1x7-7x1(2)+id(0)|dil3(1)+avg(3)|conv3(0)+sep7(1)"
NETWORKS = [
    *((PNAS_CELL, preset) for preset in ("proxy", "cifar", "mobile", "compact")),
    (NB201_CELL, "cifar"),
    (NB201_CELL, "compact"),
    ("plain", "compact"),
]


def build_perceptron(depth, width, activation):
    return nn.Sequential(
        nn.Linear(4, width), *(nn.Sequential(activation(), nn.Linear(width, width)) for _ in range(depth))
    )


def build_model_space():
    choices = {"depth": [0, 1, 2, 3], "width": [4, 8, 16, 32], "activation": [nn.ReLU, nn.GELU, nn.Tanh]}
    return ModelSpace(build_perceptron, choices, example=torch.zeros(1, 4))


def build_pool():
    generator = np.random.default_rng(0)
    return Pool(NB201Space().sample(generator) for _ in range(60))


DIMENSIONS = {
    "rate": Number(1e-4, 1, log=True),
    "layers": Number(1, 8, integer=True),
    "kind": Choice(("a", "b", "c")),
    "shift": Normal(0, 1, when=("kind", 1)),
}
SEARCHES = {
    "pnas": lambda: Search(PNASSpace(), max_trials=JOB_COUNT),
    "pnas-budget": lambda: Search(PNASSpace(max_blocks=3), steps=(1, 3, 9), budget=5, delta=1.1, p=0.5),
    "pnas-beam": lambda: Search(PNASSpace(max_blocks=2), beam=4, max_trials=JOB_COUNT, delta=0.9),
    "pnas-limit": lambda: Search(PNASSpace(), max_trials=JOB_COUNT, max_params=1e6, mode="min"),
    "nb201-deadline": lambda: Search(NB201Space(), steps=(1, 6), seed=1),
    "nb201-objectives": lambda: Search(NB201Space(), steps=(1, 4), mode=("max", "min"), max_trials=JOB_COUNT),
    "nb101": lambda: Search(NB101Space(), steps=1, max_trials=JOB_COUNT),
    "pool": lambda: Search(build_pool(), steps=(1, 4), max_trials=JOB_COUNT, delta=0),
    "hyperparameters": lambda: Search(ConfigSpace(DIMENSIONS), steps=1, max_trials=JOB_COUNT),
    "constraints": lambda: Search(ConfigSpace(DIMENSIONS), steps=1, max_trials=JOB_COUNT, seed=2),
    "joint": lambda: Search(ConfigSpace(DIMENSIONS, cells=PNASSpace(max_blocks=2)), max_trials=JOB_COUNT),
    "model": lambda: Search(build_model_space(), steps=(1, 4), max_trials=JOB_COUNT),
}


def compute_checksum(text):
    return zlib.crc32(text.encode())


def record_search(name):
    """Run the search `name` on three workers, and return the steps and the string of each job."""
    search = SEARCHES[name]()
    pending_jobs = deque()
    while True:
        if name == "nb201-deadline":
            search.plan_time(20 - sum(result.seconds for result in search.results) / 3, workers=3)
        if len(pending_jobs) < 3 and (job := search.ask()):
            pending_jobs.append(job)
            continue
        if not pending_jobs:
            return [f"{job.steps} {job.cell}" for job in search.jobs]
        job = pending_jobs.popleft()
        noise = compute_checksum(f"{job.cell}{job.steps}") / 2**32
        value = str(job.cell).count("3") + len(str(job.cell)) / 50 + noise
        search.tell(
            job,
            None if noise < 0.08 else (value, len(str(job.cell)))[: len(search.options.modes)],
            seconds=job.steps * (0.5 + noise),
            constraints={"rate": job.cell.values["rate"] - 0.01} if name == "constraints" else None,
        )


def record_network(cell, preset):
    """Return a checksum of the weights' names, shapes and order, which model files and checkpoints depend on."""
    with torch.device("meta"):
        network = build_network(cell, preset=preset, auxiliary=True)
    tensors = [*network.state_dict().items(), *network.named_parameters()]
    return compute_checksum(repr([(name, tuple(tensor.shape)) for name, tensor in tensors]))
