import torch

from kvpack.attention.arrays import Partial
from kvpack.attention.attention import attend
from kvpack.engines.transformers.step import Rotation
from kvpack.matching.predictor import Learner, Tokens
from kvpack.matching.references import Reservoir

SIZE = 16
ROTATION = Rotation.of(1000.0 ** -torch.linspace(0, 1, SIZE // 2), SIZE)


def document(num_tokens, generator):
    """Two heads. Questions look up the tokens whose value starts with a positive number, by repeating their keys."""
    keys, values = torch.randn(2, 2, num_tokens, SIZE, generator=generator)
    keys = 4 * keys / keys.norm(dim=2, keepdim=True)
    tokens = Tokens(keys, values, 5, 5 + num_tokens, ROTATION.move, None)
    asked = torch.multinomial((values[..., 0] > 0).float(), 2000, replacement=True, generator=generator)
    q = keys.take_along_dim(asked[..., None], dim=1) + 0.1 * torch.randn(2, 2000, SIZE, generator=generator)
    reservoir, seen = Reservoir(2000, generator), attend(q, keys, values)
    reservoir.add(q, seen, Partial(torch.full_like(q, 3.0), seen.lse - 2))
    return tokens, reservoir.take().of_heads(torch.arange(2), keys.device)


def test_it_learns_which_tokens_are_asked_for_and_how_on_a_longer_document_than_it_saw():
    generator = torch.Generator().manual_seed(0)
    learner = Learner(generator)
    for num_tokens in (200, 300, 250):
        learner.add(*document(num_tokens, generator))
    predictor, (tokens, _) = learner.predictor(), document(500, generator)

    is_asked, log_energy = tokens.values[..., 0] > 0, predictor.log_energy(tokens)
    assert (log_energy[is_asked][:, None] > log_energy[~is_asked]).float().mean() > 0.95

    q, seen, rest = predictor.queries(tokens, predictor.typical_energy(log_energy), 300, generator)
    attention, chosen = (q @ tokens.keys.mT).softmax(dim=2).max(dim=2)
    assert attention.mean() > 0.7 and is_asked.gather(1, chosen).float().mean() > 0.8
    torch.testing.assert_close(seen.output, attend(q, tokens.keys, tokens.values).output)
    torch.testing.assert_close(seen.lse - rest.lse, torch.full_like(seen.lse, 2), atol=0.1, rtol=0)
    torch.testing.assert_close(rest.output, torch.full_like(q, 3), atol=0.01, rtol=0)
