import pytest
import torch
from support.capturing import Function, assert_matches, captured, operators, randn, reloaded
from torch import nn

IDS = torch.tensor([3, 0, 9, 9, 1, 0, 0, 4])


@pytest.mark.parametrize("last", [False, True])
def test_bags_by_offsets(last):
    def body(m, ids, offsets, factors):
        return m.sum(ids, offsets, factors), m.mean(ids, offsets), m.max(ids, offsets)

    bags = {
        mode: nn.EmbeddingBag(10, 5, mode=mode, include_last_offset=last, padding_idx=padding)
        for mode, padding in [("sum", -1), ("mean", 0), ("max", 0)]
    }
    model = Function(body, **bags)
    graph = reloaded(captured(model, IDS, torch.tensor([0, 2, 2, 5, 7, 8]), randn(8)))
    assert operators(graph) == ["embedding_bag"] * 3
    assert_matches(graph, model, IDS[:5], torch.tensor([0, 1, 5]), randn(5))


def test_bags_of_one_length():
    model = nn.EmbeddingBag(10, 5).eval()
    graph = captured(model, IDS.reshape(2, 4).int())
    assert "torch" not in operators(graph)
    assert_matches(graph, model, IDS[:6].reshape(3, 2).int())


def test_sorted_searches():
    edges = torch.tensor([-1.0, 0.0, 0.0, 2.0])

    def body(x, ids):
        return (
            torch.bucketize(x, edges),
            torch.bucketize(ids, edges, right=True, out_int32=True),
            torch.searchsorted(ids.cumsum(0), ids * 3, side="right"),
            torch.searchsorted(edges.flip(0), x, sorter=torch.tensor([3, 2, 1, 0])),
        )

    x = torch.tensor([0.0, -5.0, 2.0, 0.5, torch.inf, torch.nan])
    assert "torch" not in operators(captured(Function(body), x, IDS))
