import pytest
import torch

from coursekit.exercises.transformer import Shape, Transformer, next_token_loss, tokens

SHAPE = Shape(hidden=48, seq_len=8)


def test_the_spec_counts_its_weights():
    assert sum(each.numel() for each in Transformer(SHAPE).parameters()) == SHAPE.llm.parameters


def test_a_seed_fixes_the_weights_and_leaves_torchs_own_alone():
    before = torch.get_rng_state()
    first, again, other = (Transformer(SHAPE, seed=seed).head.weight for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(before, torch.get_rng_state())


def test_it_cannot_see_ahead():
    model, batch = Transformer(SHAPE), tokens(SHAPE, 2)
    torch.testing.assert_close(model(batch[:, :8])[:, :4], model(batch[:, :4]))


@pytest.fixture
def one_thread():
    """On a busy machine, torch's threads spend their time waiting for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_it_learns(one_thread):
    model = Transformer(SHAPE)
    optimiser, unseen = torch.optim.Adam(model.parameters(), 1e-2), tokens(SHAPE, 64, seed=99)
    before = next_token_loss(model, unseen)
    for step in range(25):
        optimiser.zero_grad()
        next_token_loss(model, tokens(SHAPE, 32, seed=step)).backward()
        optimiser.step()
    assert next_token_loss(model, unseen) < before / 2
