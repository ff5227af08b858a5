"""Ray Client is rejected, because Tune would run a copy of the searcher on the cluster."""

import socket
import subprocess
import sys

import ray

from divnas_tune.cli.main import main
from tests.helpers import run_python

CLIENT_PROGRAM = """
import sys, ray
from ray import tune
from divnas_tune import DiverseMBestSearcher

def train(config):
    return {"accuracy": 1}

ray.init(sys.argv[1])
searcher = DiverseMBestSearcher(metric="accuracy", mode="max")
for start_experiment in (
    lambda: tune.run(train, search_alg=searcher, storage_path=sys.argv[2]),
    lambda: tune.Tuner(train, tune_config=tune.TuneConfig(search_alg=searcher)),
):
    try:
        start_experiment()
    except RuntimeError as error:
        print(error)
"""


def test_ray_client_is_rejected_before_any_trial(ray_instance, tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as unused_socket:
        _, port = unused_socket.getsockname()
    cluster_address = ray.get_runtime_context().gcs_address
    client_address = f"ray://127.0.0.1:{port}"
    arguments = (
        f"-m ray.util.client.server --mode legacy --host 127.0.0.1 --port {port} --address {cluster_address}"
    )
    with subprocess.Popen([sys.executable, *arguments.split()]) as server:
        try:
            output = run_python(CLIENT_PROGRAM, client_address, tmp_path, timeout=200)
        finally:
            server.kill()
    assert output.count("`ray job submit`") == 2
    assert main(["search", "--out", str(tmp_path / "out"), "--address", client_address]) == 2
    assert "ray job submit" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
