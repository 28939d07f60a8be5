"""Sizes stay free where the float model lets them, and are refused where the graph is wrong."""

import pytest
import torch
from support.capturing import Function, assert_matches, captured, operators, randn, reloaded, run
from torch import nn
from torch.nn import functional as F

from qfuse import QfuseError
from qfuse.frontends.torch import NotExportable, capture
from qfuse.frontends.torch.export import unspecializing


def shapes(graph):
    return [[str(size) for size in param.shape] for param in graph.body.params]


def test_an_example_of_one_small_image_leaves_batch_and_size_free():
    layers = [nn.Conv2d(1, 2, 3, 2, 1), nn.MaxPool2d(2), nn.Conv2d(2, 2, 1)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()
    graph = captured(model, randn(1, 1, 4, 4))
    assert shapes(graph) == [["batch", "1", "height", "width"]]
    assert_matches(graph, model, randn(5, 1, 17, 30))


@pytest.mark.parametrize(
    "pool", [nn.MaxPool1d(2), nn.MaxPool1d(3, 2, 1, dilation=2, ceil_mode=True)], ids=str
)
def test_max_pooling_over_time_leaves_the_length_free(pool):
    model = nn.Sequential(nn.Conv1d(2, 3, 3), pool).eval()
    graph = captured(model, randn(2, 2, 20))
    assert shapes(graph) == [["batch", "2", "length"]]
    assert [node.sources[0].op for node in graph.walk()] == ["conv1d", "max_pool1d"]
    for length in (9, 20, 33):
        assert_matches(graph, model, randn(3, 2, length))


def test_an_example_of_one_token_leaves_the_length_free():
    model = Function(lambda m, ids: m.table(ids).cumsum(1), table=nn.Embedding(9, 2))
    graph = captured(model, torch.tensor([[3]]))
    assert shapes(graph) == [["batch", "length"]]
    assert_matches(graph, model, torch.arange(6).view(2, 3))


def test_a_short_last_batch_of_one_runs():
    model = Function(lambda x, y: x[torch.arange(y.shape[0])] * y)
    graph = captured(model, randn(4, 3), randn(4, 3, seed=1))
    assert_matches(graph, model, randn(1, 3), randn(1, 3, seed=1))


def test_an_operand_that_broadcasts_keeps_its_size_of_one():
    model = Function(torch.add)
    graph = captured(model, randn(2, 3), randn(1, 3))
    assert_matches(graph, model, randn(5, 3), randn(1, 3))


SPECIAL_AT_ONE = {
    "squeeze": lambda x: x.squeeze().softmax(0),
    "length": lambda x: x * 2 if len(x) == 1 else x,
}


@pytest.mark.parametrize("function", SPECIAL_AT_ONE.values(), ids=SPECIAL_AT_ONE)
@pytest.mark.parametrize(("example", "other"), [(1, 4), (4, 1)])
def test_a_model_that_treats_size_one_apart_is_refused_on_the_other_side(function, example, other):
    graph = captured(Function(function), randn(example, 3))
    with pytest.raises(QfuseError, match="quantize again"):
        run(graph, randn(other, 3))


@pytest.mark.parametrize(("example", "other"), [(1, 4), (4, 1)])
def test_a_branch_on_size_one_is_captured_from_either_side(example, other):
    model = Function(lambda x: x - x.mean(0) if x.shape[0] > 1 else x)
    assert_matches(captured(model, randn(example, 3)), model, randn(other, 3))


def test_a_guard_against_one_is_dropped_where_both_sides_agree():
    model = Function(lambda x: x.clone() if x.shape[0] > 1 else x + 0)
    assert_matches(captured(model, randn(4, 3)), model, randn(1, 3))


@pytest.mark.parametrize(
    ("function", "fits", "misfit", "message"),
    [
        (lambda x: x.sum(0) if x.shape[0] % 2 else x, 6, 5, r"mod\(batch, 2\) == 0"),
        (lambda x: x.sum(0) if x.shape[0] > 7 else x, 7, 8, "batch <= 7"),
        (lambda x: x + torch.arange(5.0)[: x.shape[0], None], 5, 6, "batch <= 5"),
        (lambda x: x.sum(0) if x.shape[0] / 3 < 1.5 else x, 2, 5, "batch"),
    ],
)
def test_guards_are_saved_and_checked(function, fits, misfit, message):
    graph = reloaded(captured(Function(function), randn(4, 3)))
    assert_matches(graph, Function(function), randn(fits, 3))
    with pytest.raises(QfuseError, match=message):
        run(graph, randn(misfit, 3))


def test_a_factor_that_floats_round_unlike_a_fraction_fixes_the_size():
    # In floats, 0.29 * 100 is below 29.
    model = Function(lambda x: x[: torch.sym_int(x.shape[0] * 0.29)])
    with pytest.raises(QfuseError, match="batch == 10"):
        run(captured(model, randn(10, 2)), randn(100, 2))


def same_padded(x):
    for _ in range(3):
        sizes = x.shape[:1:-1]
        totals = [max((-(-n // 2) - 1) * 2 + 3 - n, 0) for n in sizes]
        x = F.pad(x, [side for total in totals for side in (total // 2, total - total // 2)])
        x = F.conv2d(x, torch.ones(1, 1, 3, 3), stride=2)
    return x


def test_same_padding_works_at_any_size():
    graph = captured(Function(same_padded), randn(1, 1, 16, 16))
    assert_matches(graph, Function(same_padded), randn(2, 1, 23, 10))


def test_the_batch_stays_free_when_other_sizes_are_too_complex(monkeypatch):
    monkeypatch.setattr(unspecializing, "_MOST_TERMS", 3)
    graph = captured(Function(same_padded), randn(1, 1, 16, 16))
    assert shapes(graph) == [["batch", "1", "16", "16"]]


def test_a_size_read_from_the_data_is_bound_at_run_time():
    model = Function(lambda x, n: torch.arange(n.item()) + x.sum() * x.max().item())
    graph = captured(model, randn(2, 3), torch.tensor(4))
    assert "bind" in operators(graph)
    assert_matches(graph, model, randn(2, 3), torch.tensor(7))


def test_python_that_branches_on_data_is_left_to_define_by_run(capfd):
    with pytest.raises(NotExportable):
        capture(Function(lambda x: x + 1 if x.sum() > 0 else x), (randn(2, 3),))
    assert capfd.readouterr() == ("", "")
