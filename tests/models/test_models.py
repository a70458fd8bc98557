"""The optimized models against the reference implementations in fp32."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.reference_models import ReferenceLinear, ReferenceLstm, make_dense_bag
from torch import nn

from zsvqa_hf.models import classifier
from zsvqa_hf.models.classifier import FIRST_WORD, Batch, Questions
from zsvqa_hf.models.linear import BagRecipe, ImageRecipe
from zsvqa_hf.models.lstm import LstmRecipe, PaddedLstm, apply_half_dropout
from zsvqa_hf.runs import RunSpec, Vocabulary
from zsvqa_hf.runtime.devices import disable_tf32

WORDS, ANSWERS, IMAGE_SIZE, ROWS = 30, 7, 24, 150
SPEC = RunSpec(model="", config="", seed=0, epochs=1, batch_size=ROWS, learning_rate=1e-3, image_encoder=None)
VOCABULARY = Vocabulary(words=[f"w{i}" for i in range(WORDS)], answers=[f"a{i}" for i in range(ANSWERS)])


def make_recipe(recipe_class):
    recipe = recipe_class(SPEC)
    recipe.vocabulary = VOCABULARY
    return recipe


def make_table(questions):
    return pa.table({"question_words": pa.array(questions, pa.list_(pa.string()))})


@pytest.fixture
def batch():
    """Questions of 1 to 14 words, with repeats, as indices into the vocabulary; images; answers."""
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    word_indices = [rng.integers(WORDS, size=rng.integers(1, 15)) for _ in range(ROWS)]
    return word_indices, torch.rand(ROWS, IMAGE_SIZE), torch.randint(ANSWERS, (ROWS,))


def pad_questions(recipe, word_indices, width=None):
    questions = recipe.encode_questions(make_table([[f"w{index}" for index in row] for row in word_indices]))
    return questions.pad(torch.arange(len(word_indices)), width or int(questions.lengths.max(initial=1)))


def to_reference_names(tensors):
    """`LstmVqa`'s weights or gradients, under the reference model's names and without the padding flags."""
    reference = {}
    for name, tensor in tensors.items():
        if name.startswith("lstm.layers."):
            layer, variant = name.split(".")[2:]
            name = f"lstm.{variant.removesuffix('0')}{layer}"
            tensor = tensor[:, : (200, 512)[int(layer)]] if "weight_ih" in variant else tensor
        reference[name] = tensor.cpu()
    return reference


def compute_relative_error(value, expected):
    return float((value.detach().float().cpu() - expected.detach()).norm() / expected.detach().norm())


@pytest.mark.parametrize(("autocast", "width"), [(False, None), (False, 24), (True, None)])
@disable_tf32()
def test_lstm_matches_reference_logits_and_gradients(batch, device, autocast, width):
    word_indices, images, answers = batch
    recipe = make_recipe(LstmRecipe)
    network, reference = (
        recipe.build((IMAGE_SIZE,)).eval(),
        ReferenceLstm(FIRST_WORD + WORDS, IMAGE_SIZE, ANSWERS).eval(),
    )
    network.answer_layer.bias.data.zero_()  # it would dwarf the part of the logits that is under test
    network.lstm.train()  # it has no dropout, and cuDNN goes backward only in this mode
    reference.load_state_dict(to_reference_names(network.state_dict()))

    words = nn.utils.rnn.pad_sequence([torch.tensor(row + FIRST_WORD) for row in word_indices], batch_first=True)
    expected = reference(words, torch.tensor([len(row) for row in word_indices]), images)
    nn.functional.cross_entropy(expected, answers, reduction="sum").backward()
    inputs = pad_questions(recipe, word_indices, width).to(device), images.to(device)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        logits = network.to(device)(*inputs)
        loss = recipe.compute_loss(network, Batch(inputs, answers.to(device)))
    loss.backward()

    tolerance = 0.03 if autocast else 1e-5 if device.type == "cpu" else 1e-4
    assert compute_relative_error(logits, expected) < tolerance
    gradients = to_reference_names({name: weights.grad for name, weights in network.named_parameters()})
    for name, weights in reference.named_parameters():
        assert compute_relative_error(gradients[name], weights.grad) < tolerance, name


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("model", ["bow_resnet", "bow", "img"])
def test_linear_models_match_reference_logits_and_gradients(batch, device, model, autocast):
    word_indices, images, answers = batch
    recipe = make_recipe(ImageRecipe if model == "img" else BagRecipe)
    images = images[:, :0] if model == "bow" else images
    network = recipe.build(None if model == "bow" else (IMAGE_SIZE,))
    blocks = [weights for weights in (network.word_weights, network.image_weights) if weights is not None]
    for weights in network.parameters():
        weights.data.normal_()
    if model != "bow":
        network.standardize(images.mean(0), images.std(0))
    reference = ReferenceLinear(recipe.word_id_count, images.shape[1], ANSWERS)
    reference.load_state_dict({"linear.weight": torch.cat(blocks).T, "linear.bias": network.bias})

    bags = torch.stack([make_dense_bag(row + FIRST_WORD, FIRST_WORD + WORDS) for row in word_indices])[
        :, : recipe.word_id_count
    ]
    expected = reference(bags, (images - network.image_mean) * network.image_scale)
    nn.functional.cross_entropy(expected, answers, reduction="sum").backward()
    inputs = pad_questions(recipe, word_indices, 16).to(device), None if model == "bow" else images.to(device)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        logits = network.to(device)(*inputs)
        loss = recipe.compute_loss(network, Batch(inputs, answers.to(device)))
    loss.backward()

    tolerance = 0.02 if autocast else 1e-5
    assert compute_relative_error(logits, expected) < tolerance
    assert (
        compute_relative_error(
            torch.cat([weights.grad.to_dense() for weights in blocks]).T, reference.linear.weight.grad
        )
        < tolerance
    )
    assert compute_relative_error(network.bias.grad, reference.linear.bias.grad) < tolerance


@pytest.mark.parametrize("autocast", [False, True])
def test_padding_leaves_the_states_at_exactly_zero_and_its_weights_never_learn(device, autocast):
    torch.manual_seed(0)
    lstm = PaddedLstm(8, 16, 2).to(device)
    padding = (torch.arange(6) < torch.tensor([[6], [4], [0]])).to(device)
    inputs = torch.randn(3, 6, 8, device=device, requires_grad=True)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        states = lstm(inputs, padding)
    states.sum().backward()
    assert not states[0].any()
    assert states[1:].all()
    assert not inputs.grad[padding].any()
    for layer, size in zip(lstm.layers, (8, 16), strict=True):
        assert not layer.weight_ih_l0.grad[:, size:].any()


def test_dropout_keeps_half_of_each_position_and_doubles_it():
    torch.manual_seed(0)
    dropped = apply_half_dropout(torch.ones(4001, 24))
    assert dropped.unique().tolist() == [0, 2]
    assert (dropped.mean(0) - 1).abs().max() < 0.06
    assert (torch.corrcoef(dropped.T) - torch.eye(24)).abs().max() < 0.07


def test_unknown_word_is_a_token_for_lstm_and_dropped_from_bag():
    rows = make_table([["w1", "new", "w0", "w1"], [], ["new"]])
    sequence, bag = (make_recipe(variant).encode_questions(rows) for variant in (LstmRecipe, BagRecipe))
    assert sequence.pad(torch.arange(3), 4).tolist() == [[3, 1, 2, 3], [0, 0, 0, 0], [0, 0, 0, 1]]
    assert bag.pad(torch.arange(3), 2).tolist() == [[2, 3], [0, 0], [0, 0]]


def test_vocabularies_are_by_frequency_and_the_answers_are_capped(monkeypatch):
    monkeypatch.setattr(classifier, "MAX_ANSWERS", 2)
    rows = make_table([["b", "c"], ["c", "a"], [], []]).append_column("answer", pa.array(["z", "y", "x", "z"]))
    (recipe := BagRecipe(SPEC)).prepare(rows)
    assert recipe.vocabulary == Vocabulary(words=["c", "a", "b"], answers=["z", "x"])


@given(st.lists(st.lists(st.integers(1, 99), max_size=40), min_size=1, max_size=8), st.data())
def test_pad_returns_left_padded_word_ids(questions, data):
    ids = np.array([word for question in questions for word in question], np.int32)
    stored = Questions.from_ids(ids, np.array([len(question) for question in questions]))
    rows = np.array(data.draw(st.lists(st.integers(0, len(questions) - 1), min_size=1)))
    width = int(stored.lengths[rows].max()) + data.draw(st.integers(1, 5))
    expected = [[0] * (width - len(questions[row])) + questions[row] for row in rows]
    assert stored.pad(torch.from_numpy(rows), width).tolist() == expected


def test_rowwise_adam_matches_dense_adam():
    rng, recipe = np.random.default_rng(0), make_recipe(BagRecipe)
    sparse, dense = recipe.build(None), recipe.build(None).eval()  # which makes its gradients dense
    optimizers = {sparse: recipe.create_optimizer(sparse), dense: recipe.create_optimizer(dense)}
    for _ in range(200):
        word_indices = [rng.zipf(1.5, 3).clip(max=WORDS) - 1 for _ in range(4)]
        rows = Batch((pad_questions(recipe, word_indices), None), torch.from_numpy(rng.integers(ANSWERS, size=4)))
        for network, optimizer in optimizers.items():
            optimizer.zero_grad()
            recipe.compute_loss(network, rows).backward()
            assert network.word_weights.grad.is_sparse == (network is sparse)
            optimizer.step()
    assert dense.word_weights.abs().max() > 0.02
    torch.testing.assert_close(sparse.word_weights, dense.word_weights, atol=1e-5, rtol=1e-3)


def test_lstm_uses_clamped_rmsprop_with_exponential_decay(device):
    recipe = make_recipe(LstmRecipe)
    assert [recipe.get_learning_rate_factor(step, 1) for step in (0, 50_000, 100_000)] == pytest.approx([1, 0.3, 0.09])
    optimized, reference = (nn.Linear(300, 7).to(device) for _ in range(2))
    reference.load_state_dict(optimized.state_dict())
    optimizers = recipe.create_optimizer(optimized), torch.optim.RMSprop(reference.parameters(), SPEC.learning_rate)
    for _ in range(20):
        for weights, reference_weights in zip(optimized.parameters(), reference.parameters(), strict=True):
            weights.grad = 20 * torch.randn_like(weights)
            reference_weights.grad = weights.grad.clamp(-10, 10)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(optimized.state_dict(), reference.state_dict())
