"""Every model from end to end, on the GPUs if there are any. Nothing here needs spaCy, `datasets` or the Hub."""

import gc
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT
from support.launching import read_results, start_spy, wait_for_process
from support.reference_models import save_random_encoder
from support.tiny_encoders import save_encoder
from support.tiny_vlms import save_vlm
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

import zsvqa_hf
from zsvqa_hf.models import MODELS
from zsvqa_hf.models.examples import make_examples
from zsvqa_hf.models.trained import TrainedModel
from zsvqa_hf.runs import Run
from zsvqa_hf.training.cuda_graphs import GraphedStep
from zsvqa_hf.training.loop import Trainer

GPUS = torch.cuda.device_count()
DATA = str(ROOT / "tests/release/format_1/export")
CUSTOM_MODEL = f"{Path(__file__).with_name('custom_model.py')}:Custom"
pytestmark = pytest.mark.slow
needs_gpu = pytest.mark.skipif(not GPUS, reason="needs an NVIDIA GPU")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each model's arguments of `train`, with very small frozen models of random weights."""
    directory = tmp_path_factory.mktemp("frozen_models")
    save_random_encoder(directory / "resnet", "test_resnet", size=64)
    common = {"data": DATA, "config": "zero_shot", "epochs": 4, "batch_size": 16, "fp32": False}
    models = {name: common | {"model": name, "image_encoder": str(directory / "resnet")} for name in MODELS}
    models["custom"] = models["img"] | {"model": CUSTOM_MODEL}
    architectures = {"image_encoder": "siglip", "text_encoder": "bert", "language_model": "t5"}
    models["open_vocab"] |= {
        option: save_encoder(directory / architecture, architecture) for option, architecture in architectures.items()
    }
    models["vlm"] = common | {
        "model": str(save_vlm(directory / "smolvlm", "smolvlm")),
        "epochs": 2,
        "max_new_tokens": 3,
    }
    return models


@pytest.fixture(scope="module")
def fp32_runs(models, tmp_path_factory):
    """Each model's run in fp32, without CUDA graphs or GPU decoding."""
    directory, eager = tmp_path_factory.mktemp("fp32"), {"fp32": True, "cuda_graphs": False, "gpu_decoding": False}
    return {name: zsvqa_hf.train(**job | eager, output=directory / name) for name, job in models.items()}


def make_jobs(models, directory, **changes):
    return [
        job | {"output": str(directory / name), "checkpoint_seconds": 600} | changes for name, job in models.items()
    ]


def read_losses(directory):
    return [epoch.loss for epoch in Run.open(directory).record.curve]


def load_model(run):
    return TrainedModel.load(run.root, code=CUSTOM_MODEL if run.model == "Custom" else None)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_matches_fp32_losses(models, fp32_runs, tmp_path, precision):
    wait_for_process(start_spy(tmp_path, "events", "jobs", make_jobs(models, tmp_path), gpus=True, precision=precision))
    for name, reference in fp32_runs.items():
        assert Run.open(tmp_path / name).record.precision == precision
        assert read_losses(tmp_path / name)[-1] < read_losses(tmp_path / name)[0], name
        assert read_losses(tmp_path / name) == pytest.approx(read_losses(reference.root), 0.1), (
            name
        )  # other dropout masks


@needs_gpu
def test_cuda_graphs_match_eager_losses(models, fp32_runs, tmp_path):
    for name in *MODELS, "vlm":
        zsvqa_hf.train(**models[name] | {"fp32": True}, output=tmp_path / name, cuda_graphs=True)
        assert read_losses(tmp_path / name) == pytest.approx(read_losses(fp32_runs[name].root), 1e-3), name


@pytest.mark.skipif(bool(GPUS), reason="the other tests use the real GPU")
def test_steps_on_static_inputs_match_eager_losses(models, fp32_runs, tmp_path, monkeypatch):
    """Without a GPU, a replay calls the captured function again, which sees new rows only through its static inputs."""
    functions = []

    def capture_function(self, function):
        functions.append(function)
        function()
        return function

    monkeypatch.setattr(GraphedStep, "_capture", capture_function)
    monkeypatch.setattr(Trainer, "_should_use_cuda_graphs", lambda self: True)
    for name in "Stream", "graph_pool_handle", "get_sync_debug_mode", "set_sync_debug_mode":
        monkeypatch.setattr(torch.cuda, name, lambda *args: None)
    run = zsvqa_hf.train(**models["vlm"] | {"fp32": True}, output=tmp_path)
    assert read_losses(run.root) == pytest.approx(read_losses(fp32_runs["vlm"].root), 1e-4)
    step_count = run.record.spec.epochs * len(zsvqa_hf.Prepared.open(DATA).read("zero_shot", "train")) // 16
    assert 0 < len(functions) < step_count


def test_predict_reproduces_run_predictions_and_accepts_untuned_vlm(models, fp32_runs, tmp_path):
    for name, run in fp32_runs.items():
        output = zsvqa_hf.predict(
            run.root, DATA, tmp_path / f"{name}.json", code=CUSTOM_MODEL if name == "custom" else None
        )
        assert json.loads(output.read_text()) == json.loads(run.get_predictions_path().read_text()), name
    output = zsvqa_hf.predict(models["vlm"]["model"], DATA, tmp_path / "untuned.json", config="zero_shot")
    assert zsvqa_hf.score(output, data=DATA)["count"] == 19


def test_killed_run_resumes(models, tmp_path):
    uninterrupted, killed = (
        models["lstm_vgg"] | {"output": str(tmp_path / name)} for name in ("uninterrupted", "killed")
    )
    wait_for_process(
        start_spy(
            tmp_path, "first", "jobs", [uninterrupted, killed | {"die_at_save": 3}], gpus=True, small_lstm=not GPUS
        ),
        killed=True,
    )
    assert not json.loads((tmp_path / "killed/run.json").read_text())["finished"]
    wait_for_process(start_spy(tmp_path, "second", "jobs", [killed], gpus=True, small_lstm=not GPUS))
    assert read_losses(tmp_path / "killed") == pytest.approx(read_losses(tmp_path / "uninterrupted"), 1e-3)
    assert GPUS or read_results(tmp_path / "killed") == read_results(tmp_path / "uninterrupted")


def test_distributed_training_matches_single_process_losses(models, fp32_runs, tmp_path):
    processes = GPUS or 2
    jobs = make_jobs(models, tmp_path, fp32=True)
    wait_for_process(start_spy(tmp_path, "events", "jobs", jobs, processes=processes, gpus=bool(GPUS) and "nccl"))
    for name, reference in fp32_runs.items():
        assert Run.open(tmp_path / name).record.processes == processes
        tolerance = 0.15 if name in ("lstm_vgg", "open_vocab") else 1e-3  # these two use dropout
        assert read_losses(tmp_path / name) == pytest.approx(read_losses(reference.root), tolerance), name


@pytest.mark.skipif(bool(GPUS), reason="the other tests use the real GPU")
@pytest.mark.parametrize("name", [*MODELS, "custom"])
def test_classifier_has_no_host_tensor_on_fake_gpu(fp32_runs, name):
    data, model = zsvqa_hf.Prepared.open(DATA), load_model(fp32_runs[name])
    (examples,), _ = make_examples(model.recipe, data, [data.read("zero_shot", "train")], torch.device("cpu"))
    batch = examples.get_batch(torch.arange(4), int(np.max(examples.lengths, initial=1)))
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad(), torch.backends.cudnn.flags(enabled=False):

        def make_fake_gpu_tensor(tensor):
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")

        for layer in model.network.modules():  # as `to` does, which leaves behind what is not registered
            for store in layer._parameters, layer._buffers:
                store.update(tree_map_only(torch.Tensor, make_fake_gpu_tensor, dict(store)))
        batch = tree_map_only(torch.Tensor, make_fake_gpu_tensor, batch)
        assert model.recipe.compute_loss(model.network.train(), batch).device.type == "cuda"
        assert model.recipe.compute_logits(model.network.eval(), batch.inputs).device.type == "cuda"


@pytest.mark.skipif(bool(GPUS), reason="the other tests use the real GPU")
def test_vlm_has_no_host_tensor_on_meta_device(fp32_runs, monkeypatch):
    """A VLM's batches are tokenized, which fake tensors do not support, so the meta device replaces the GPU."""
    data, model = zsvqa_hf.Prepared.open(DATA), load_model(fp32_runs["vlm"])
    (examples,), _ = make_examples(model.recipe, data, [data.read("zero_shot", "train")], torch.device("cpu"))
    assert model.recipe.collate_static_batch(examples.get_batch(torch.arange(4), 0))  # verifies packing, with values
    network, vlm, inputs = model.network.to("meta").train(), model.recipe.vlm.model, []
    monkeypatch.setenv("TRANSFORMERS_DISABLE_TORCH_CHECK", "1")  # those checks read values, and so does SDPA's mask
    vlm.set_attn_implementation("eager")
    vlm.register_forward_pre_hook(lambda *args: inputs.extend(tree_leaves(args)), with_kwargs=True)
    loss = model.recipe.compute_loss(network, examples.get_batch(torch.arange(4), 0))
    loss.backward()
    assert {value.device.type for value in [loss, *inputs] if isinstance(value, torch.Tensor)} == {"meta"}
    assert not vlm.use_kernels  # which a GPU would download

    monkeypatch.delenv("TRANSFORMERS_DISABLE_TORCH_CHECK")  # a CUDA graph's step reads no value, even for a check
    batch = model.recipe.collate_static_batch(examples.get_batch(torch.arange(4), 0))
    model.recipe.compute_loss(network, batch).backward()
    assert {tensor.device.type for tensor in batch.values()} == {"meta"}


def test_finished_job_releases_parameters(models, tmp_path):
    def count_weights():
        return sum(type(value) is torch.nn.Parameter for value in gc.get_objects())

    gc.collect()
    before = count_weights()
    for name, job in models.items():
        run = zsvqa_hf.train(**job | {"epochs": 1}, output=tmp_path / name)
        assert count_weights() <= before, name
        zsvqa_hf.predict(run.root, DATA, tmp_path / f"{name}.json", code=CUSTOM_MODEL if name == "custom" else None)
        assert count_weights() <= before, name
