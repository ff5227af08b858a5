"""A search of a `ModelSpace`, as Tune's own tools and `load_results` show it."""

import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from ray import tune

from divnas_tune import DiverseMBestSearcher, DiversePromotionScheduler, cells, load_results
from search_spaces import ModelSpace


def build_model(block, width):
    hidden_layers = [torch.nn.Linear(width, width) for _ in range(block.get("depth", 0))]
    return torch.nn.Sequential(torch.nn.Linear(6, width), *hidden_layers)


@pytest.mark.oldest_ray
def test_tune_shows_each_choice_and_finds_the_front_and_its_checkpoint(
    ray_instance, tmp_path, capsys, subtests
):
    blocks = [{"kind": "plain"}, {"kind": "deep", "depth": tune.choice([1, 2])}]
    space = ModelSpace(
        build_model, {"block": tune.choice(blocks), "width": [2, 4, 8]}, example=torch.zeros(1, 6)
    )
    param_space = {"net": {"model": cells(space)}, "lr": tune.uniform(0, 1)}

    def train(config):
        size = sum(parameter.numel() for parameter in space.build(config["net"]["model"]).parameters())
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "cell").write_text(config["net"]["model"])
            metrics = {"accuracy": size - 1000 * config["steps"], "steps_run": config["steps"]}
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(directory))

    searcher = DiverseMBestSearcher(
        metric=["accuracy", "size"],
        mode=["max", "min"],
        known=(None, space.params),
        max_params=150,
        promotions=3,
    )
    result_grid = tune.Tuner(
        tune.with_resources(train, {"cpu": 4}),
        param_space=param_space,
        tune_config=tune.TuneConfig(
            search_alg=searcher,
            scheduler=DiversePromotionScheduler(steps=(1, 2)),
            metric="accuracy",
            mode="max",
            num_samples=12,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(storage_path=str(tmp_path), name="run", verbose=1),
    ).fit()

    frame = result_grid.get_dataframe()
    trial_cells = list(map(space.parse, frame["config/net/model"]))
    assert list(frame["config/net/model_choices/width"]) == [cell.choices["width"] for cell in trial_cells]
    assert list(frame["config/net/model_choices/block"]) == [
        cell.choices["block"]["kind"] for cell in trial_cells
    ]
    depths = [cell.choices["block"].get("depth", 0) for cell in trial_cells]
    assert list(frame["config/net/model_choices/block[deep]/depth"].fillna(0)) == depths
    assert (
        list(frame["params"]) == list(frame["size"]) == list(frame["accuracy"] + 1000 * frame["config/steps"])
    )
    assert frame["params"].max() <= 150
    assert list(frame["rung"]) == list(frame["config/steps"] - 1)
    [*_, header] = [line for line in capsys.readouterr().out.splitlines() if "Trial name" in line]
    assert "_choices/width" in header  # Tune shortens a long name at its start.
    best_result = result_grid.get_best_result()
    event_files = Path(best_result.path).glob("events.out.tfevents.*")
    assert any(b"net/model_choices/width" in path.read_bytes() for path in event_files)

    assert best_result.config == searcher.best.config
    assert best_result.config["full"]
    moved_directory = shutil.copytree(tmp_path / "run", tmp_path / "moved")
    shutil.rmtree(tmp_path / "run" / Path(best_result.path).name)
    tuner = tune.Tuner.restore(str(moved_directory), train, param_space=param_space)
    assert tuner.get_results().get_best_result().config == best_result.config
    for source in (moved_directory, tuner):
        with subtests.test(source=type(source).__name__):
            results = load_results(source)
            assert [result.config for result in results.front] == [result.config for result in searcher.front]
            assert Path(results.checkpoint.path, "cell").read_text() == str(searcher.best.cell)

    point = {key: value for key, value in best_result.config.items() if key not in ("steps", "full")}
    next_searcher = DiverseMBestSearcher(
        param_space, metric="accuracy", mode="max", points_to_evaluate=[point]
    )
    assert next_searcher.suggest("trial")["net"] == best_result.config["net"]


def test_load_results_rejects_another_source():
    with pytest.raises(TypeError, match=r"needs a ResultGrid.*got int"):
        load_results(1)
