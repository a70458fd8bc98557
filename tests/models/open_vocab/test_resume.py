import pytest
from support.launching import read_results, read_spy_log, start_spy, wait_for_process

from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.models.recipe import Recipe
from zsvqa_hf.training.train import train

pytestmark = pytest.mark.slow


def test_additional_epochs_match_uninterrupted_run(prepared, encoders, tmp_path):
    for name, epochs in ("uninterrupted", 2), ("resumed", 1), ("resumed", 2):
        train(prepared, "zero_shot", "open_vocab", tmp_path / name, epochs=epochs, **encoders)
    assert read_results(tmp_path / "resumed") == read_results(tmp_path / "uninterrupted")


def test_two_processes_shard_rows_and_resume_after_kill(prepared, encoders, tmp_path):
    data = Prepared.open(prepared)
    rows = data.get_config("zero_shot").rows["train"]
    job = {"data": str(data.root), "config": "zero_shot", "model": "open_vocab", "epochs": 1, **encoders}
    job["batch_size"] = rows // (Recipe.steps_between_saves + 5)
    uninterrupted, killed = (job | {"output": str(tmp_path / name)} for name in ("uninterrupted", "killed"))
    jobs = [uninterrupted, killed | {"die_at_step": Recipe.steps_between_saves + 1}]
    wait_for_process(start_spy(tmp_path, "first", "jobs", jobs, processes=2), killed=True)
    wait_for_process(start_spy(tmp_path, "second", "jobs", [killed], processes=2))

    assert read_results(tmp_path / "killed") == read_results(tmp_path / "uninterrupted")
    shards = [read_spy_log(tmp_path / "first", "uninterrupted", "trained", rank) for rank in (0, 1)]
    assert {row for shard in shards for batch in shard for row in batch} == set(range(rows))
    assert not set(shards[0][0]) & set(shards[1][0])
    assert len(read_spy_log(tmp_path / "second", "killed", "trained")) == len(shards[0]) - Recipe.steps_between_saves
