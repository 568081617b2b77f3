"""Selections as values: an id or a strength for each token, and mixtures."""

import json

import pytest
import torch
from torch.utils import _pytree as pytree

import lora_fx as lx
from tests.helpers.scalars import P, Q, chain, compiled


def named():
    return lx.stack({"p": P(), "q": Q()})


def test_ids_for_each_token_come_as_names_or_a_tensor():
    expected = [[0, 1, -1], [1, 1, 0]]
    for ids in ([["p", "q", None], [1, "q", 0]], torch.tensor(expected, dtype=torch.int32)):
        selection = named().select(ids)
        assert (selection.ids.tolist(), selection.ids.dtype) == (expected, torch.long)
        assert selection.weights is None
    bank = lx.stack({"p": P().detach(), "q": Q().detach()})
    assert compiled(lambda: bank.select([["p", None]]).ids, "eager")().tolist() == [[0, -1]]


@pytest.mark.parametrize("ids", [[["p"], ["p", "q"]], ["p", ["q"]], [[["p"]]], [[]], [[0, 2]]])
def test_ids_of_a_wrong_shape_are_refused(ids):
    with pytest.raises(lx.RowError):
        named().select(ids)


def test_a_rows_strength_holds_for_each_of_its_tokens():
    by_token, by_row = [[1.0, 2.0], [3.0, 4.0]], [10.0, 100.0]
    for first, second in ((by_token, by_row), (by_row, by_token)):
        scaled = lx.scale(lx.scale(P(), first), second)
        assert scaled.strength.tolist() == [[10, 20], [300, 400]]
    with pytest.raises(lx.RowError, match=r"\(2, 2\).*\(3,\)"):
        lx.scale(scaled, [1, 2, 3])
    with pytest.raises(lx.OptionError, match="2 axes"):
        lx.scale(P(), torch.ones(2, 2, 2))


@pytest.mark.parametrize("shape", [(2,), (3, 2), (3, 5, 2)])
def test_a_mixture_has_a_weight_for_each_id(shape):
    weights = torch.rand(shape, requires_grad=True)
    for ids in (["q", None], torch.tensor([1, -1]).expand(shape)):
        mixture = lx.scale(named().mix(ids, weights), 0.5)
        assert torch.equal(mixture.ids, torch.tensor([1, -1]).expand(shape))
        assert torch.equal(mixture.weights, weights)
        assert torch.autograd.grad(mixture.weights.sum(), weights)[0].eq(1).all()


@pytest.mark.parametrize(
    ("ids", "weights"),
    [("p", 1.0), ([0, 1], [1.0]), ([[0, 1]], [1, 1]), ([0, 2], [1, 1]), ([0], [float("nan")])],
)
def test_bad_mixtures_are_refused(ids, weights):
    with pytest.raises(lx.LoraError):
        named().mix(ids, weights)


@pytest.mark.parametrize(
    "entry",
    [
        P(magnitude=torch.ones(1))["0"],
        lx.Replacement(torch.ones(1, 1)),
        lx.Tokens(torch.zeros(1), torch.ones(1, 1)),
    ],
)
def test_what_is_not_linear_cannot_be_mixed(entry):
    with pytest.raises(lx.UnsupportedError, match=r"(?s)mix.*'1'"):
        lx.stack([P(), lx.Adapter({"1": entry})]).mix([0, 1], [1, 1])


def test_a_mixture_is_a_pytree():
    mixture = lx.scale(lx.Bank.empty(chain(), slots=2, rank=1).mix([1, 0], [0.25, 0.75]), 3)
    leaves, spec = pytree.tree_flatten(mixture)
    again = pytree.tree_unflatten(leaves, pytree.treespec_loads(pytree.treespec_dumps(spec)))
    got = again.ids.tolist(), again.weights.tolist(), again.strength.item()
    assert got == ([1, 0], [0.25, 0.75], 3)


def test_a_released_serialized_context_still_opens():
    spec = pytree.tree_structure(named().select([0, 1]))
    protocol, dumped = json.loads(pytree.treespec_dumps(spec))
    dumped["context"] = dumped["context"][:3]
    assert pytree.treespec_loads(json.dumps([protocol, dumped])) == spec
