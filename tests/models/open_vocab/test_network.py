"""The network on synthetic embeddings, in which an image's features equal the embedding of its answer."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import normalize, pad

from zsvqa_hf.models.classifier import FIRST_WORD, UNKNOWN
from zsvqa_hf.models.open_vocab.lexicon import Lexicon
from zsvqa_hf.models.open_vocab.network import OpenVocabVqa
from zsvqa_hf.models.open_vocab.recipe import UNSEEN_BIAS

TRAINED, CANDIDATES, SIZE = 40, 60, 64


def make_network(candidates=CANDIDATES, bias=0.0):
    torch.manual_seed(0)
    entries = CANDIDATES + 1
    visual, textual = normalize(torch.randn(entries, SIZE)), normalize(torch.randn(entries, 16))
    lexicon = Lexicon(visual, textual, torch.eye(entries), torch.zeros(entries, dtype=torch.bool), torch.zeros(entries))
    network = OpenVocabVqa(lexicon, (5, SIZE), trained_count=TRAINED, candidate_count=candidates, unseen_bias=bias)
    network.counts.fill_(3)
    return lexicon, network


def make_inputs(lexicon, answers):
    """Each image has distractor regions. Only the region that matches the question's word contains the answer."""
    images = lexicon.visual[torch.randint(CANDIDATES, (len(answers), 5))]
    images[:, 0] = images[:, 1] + lexicon.visual[answers]
    images[:, 3] = lexicon.visual[answers] + lexicon.visual[CANDIDATES]
    words = torch.full((len(answers), 1), FIRST_WORD + CANDIDATES)
    return words, normalize(images, dim=2), torch.ones(len(answers), 16), torch.zeros(len(answers), CANDIDATES + 1)


@pytest.mark.slow
def test_network_learns_to_predict_untrained_answers():
    lexicon, network = make_network(bias=UNSEEN_BIAS)
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)
    for _ in range(30):
        answers = torch.randint(TRAINED, (64,))
        optimizer.zero_grad()
        network.compute_loss(*make_inputs(lexicon, answers), answers).backward()
        optimizer.step()
    new = torch.arange(TRAINED, CANDIDATES).repeat(5)
    scores = network.eval()(*make_inputs(lexicon, new))
    assert (TRAINED + scores[:, TRAINED:].argmax(1) == new).float().mean() > 0.8
    # Also against the training answers, although no training row has an untrained answer.
    assert (scores.argmax(1) == new).float().mean() > 0.4


def test_the_bias_moves_only_the_untrained_answers():
    (lexicon, unbiased), (_, biased) = make_network(), make_network(bias=2.0)
    inputs = make_inputs(lexicon, torch.arange(4))
    expected = (torch.arange(CANDIDATES) >= TRAINED).expand(4, -1) * 2.0
    torch.testing.assert_close(biased.eval()(*inputs) - unbiased.eval()(*inputs), expected)


def test_language_model_state_raises_only_its_answer_score():
    lexicon, network = make_network()
    *others, lm_states = make_inputs(lexicon, torch.tensor([0]))
    gain = network.eval()(*others, lm_states.index_fill(1, torch.tensor(50), 4)) - network(*others, lm_states)
    assert gain[0].nonzero().flatten().tolist() == [50] and gain[0, 50] > 0


def make_perturbed_network(**options):
    lexicon, network = make_network(**options)
    for weights in network.parameters():
        weights.data += 0.05 * torch.randn_like(weights)
    return lexicon, network


@settings(max_examples=20)
@given(st.lists(st.integers(UNKNOWN, FIRST_WORD + CANDIDATES), min_size=1, max_size=8), st.integers(1, 5))
def test_padding_changes_no_score(words, padding):
    lexicon, network = make_perturbed_network()
    _, *others = make_inputs(lexicon, torch.tensor([0]))
    words = torch.tensor([words])
    padded = network.eval()(pad(words, (padding, 0)), *others)
    torch.testing.assert_close(padded, network(words, *others), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("candidates", [TRAINED, CANDIDATES])
@pytest.mark.parametrize("word", [0, UNKNOWN, FIRST_WORD])
def test_every_weight_gets_a_finite_gradient(candidates, word):
    lexicon, network = make_perturbed_network(candidates=candidates)
    answers = torch.arange(4)
    words, *others = make_inputs(lexicon, answers)
    network.compute_loss(words.fill_(word), *others, answers).backward()
    assert all(weights.grad.isfinite().all() for weights in network.parameters())


def test_mixed_precision_gives_the_loss_and_gradients_of_fp32():
    outcomes = []
    for autocast in False, True:
        lexicon, network = make_perturbed_network()
        answers = torch.arange(TRAINED)
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = network.eval().compute_loss(*make_inputs(lexicon, answers), answers)
        loss.backward()
        outcomes.append((loss.item(), torch.cat([weights.grad.flatten() for weights in network.parameters()])))
    (loss, gradient), (half_loss, half_gradient) = outcomes
    assert half_loss == pytest.approx(loss, rel=0.02)
    assert torch.cosine_similarity(gradient, half_gradient, dim=0) > 0.99
