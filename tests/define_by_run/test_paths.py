"""Which segments a model has, and that each keeps its own statistics."""

import pytest
import torch
from support.branching import assert_quantized, int8_layers, seeded, snr_db
from torch import nn

import qfuse

pytestmark = pytest.mark.filterwarnings("error::qfuse.QfuseWarning")


def rows(batch=4, seed=0):
    return torch.randn(batch, 16, generator=torch.Generator().manual_seed(seed))


class Layers(nn.Module):
    """Runs `function(layers, x)`."""

    def __init__(self, function, count=2):
        super().__init__()
        self.function = function
        self.layers = nn.ModuleList(nn.Linear(16, 16, bias=False) for _ in range(count))

    def forward(self, x):
        return self.function(self.layers, x)


def quantized(function, data, count=2):
    model = seeded(Layers, function, count)
    return model, qfuse.quantize(model, data, recipe=qfuse.Recipe(per_token=False))


def by_bool(layers, x):
    gain = 1 if x.abs().max() > 1 else 1.0
    return layers[0](x).relu() * gain


def by_item(layers, x):
    if x.abs().max().item() > 1:
        return layers[0](x).relu()
    return layers[0](x).relu()


@pytest.mark.parametrize("function", [by_bool, by_item])
def test_branches_through_one_layer_keep_their_own_ranges(function):
    model, q = quantized(function, [rows(32, s) * k for s in range(2) for k in (100, 0.01)])
    for factor in (100, 0.01):
        assert_quantized(q, model, rows(seed=7) * factor)


def test_instances_keep_their_own_weights_and_ranges():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(16, 16, bias=False)

        def forward(self, x):
            return self.fc(x) if x.abs().sum() > 0 else x

    model = seeded(lambda: nn.Sequential(*[Block() for _ in range(10)]))
    for index, block in enumerate(model):
        nn.init.orthogonal_(block.fc.weight, gain=30 if index < 5 else 1 / 30)
    q = qfuse.quantize(model, [rows(64)], recipe=qfuse.Recipe(per_token=False))
    assert [name for name, ops in int8_layers(q) if ops == ["linear"]] == [
        f"{index}.fc" for index in range(10)
    ]
    assert_quantized(q, model, rows(64)[:5], least=20)


def test_two_models_of_one_class_share_nothing():
    first, second = (seeded(Layers, by_item, seed=seed) for seed in (1, 2))
    both = [qfuse.quantize(model, [rows(32) * k]) for model, k in ((first, 1000), (second, 1))]
    assert_quantized(both[0], first, rows() * 1000)
    assert_quantized(both[1], second, rows())


def test_a_loop_runs_longer_than_in_calibration():
    def settle(layers, x):
        while x.norm() > 1:
            x = 0.5 * x + 0.05 * torch.relu(layers[0](x))
        return layers[1](x)

    x = rows(8)
    model, q = quantized(settle, [x / x.norm() * 3, x / x.norm() * 2.6])
    assert [name for name, ops in int8_layers(q) if "linear" in ops] == ["layers.0", "layers.1"]
    assert_quantized(q, model, x / x.norm() * 3)
    with pytest.warns(qfuse.QfuseWarning, match="far outside"):
        assert q(x * 10).shape == x.shape


def test_rows_picked_by_a_mask():
    def route(layers, x):
        result = torch.zeros_like(x)
        for layer, mask in zip(layers, (x[:, 0] > 0, x[:, 0] <= 0), strict=True):
            if mask.any():
                result[mask] = layer(x[mask]).relu()
        return result

    first = rows(2)
    first[:, 0] = torch.tensor([1.0, -1.0])
    model, q = quantized(route, [first, rows(64)])
    assert sum(ops == ["linear", "relu"] for _, ops in int8_layers(q)) == 2
    for batch in (1, 2, 9):
        assert_quantized(q, model, rows(batch, seed=batch))


def test_a_loop_over_the_batch():
    def route(layers, x):
        parts = [layers[0 if row.sum() > 0 else 1](row[None]) for row in x]
        return layers[2](torch.cat(parts))

    model, q = quantized(route, [rows(8, seed) for seed in range(4)], count=3)
    for batch in (1, 3, 11):
        assert_quantized(q, model, rows(batch, seed=batch))


def test_numbers_from_data_and_from_sizes():
    def scale(layers, x):
        h = layers[0](x / (x.abs().max().item() + 1e-3))
        if h.abs().sum() > 0:
            h = layers[1](h.relu().view(len(x), 1, 16) / len(x)).view(len(x) * 2, 8)
        return h

    model, q = quantized(scale, [rows(3, seed) for seed in range(8)])
    with pytest.warns(qfuse.QfuseWarning, match="far outside"):
        assert_quantized(q, model, rows(5, seed=1) * 7, least=20)


def test_a_value_that_only_a_later_branch_reads():
    def pick(layers, x):
        before = layers[0](x)
        after = before.relu()
        return after if x[0, 0] > 0 else before

    positive, negative = rows(32), rows(32, 1)
    positive[0, 0], negative[0, 0] = 1, -1
    model, q = quantized(pick, [positive])
    assert ("layers.0", ["linear", "relu"]) in int8_layers(q)
    with pytest.warns(qfuse.QfuseWarning, match="never took a path"):
        assert torch.equal(q(negative), model(negative))

    positive[1:] *= 4
    model, q = quantized(pick, [positive, negative])
    assert_quantized(q, model, positive)
    assert_quantized(q, model, negative)


def test_an_add_and_relu_alone_is_int8():
    class Add(nn.Module):
        def forward(self, x, y):
            return torch.relu(x + y) if x.sum() > -1e6 else x

    q = qfuse.quantize(Add().eval(), [(rows(32), rows(32, 1))])
    assert ["add", "relu"] in [ops for _, ops in int8_layers(q)]
    assert_quantized(q, Add(), rows(), rows(seed=1))


def test_state_carries_over_and_arguments_stay():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(16, 16)
            self.register_buffer("offset", torch.zeros(()))

        def forward(self, x):
            y = self.fc(x.mul_(2)) + self.offset if x.sum() > -1e6 else x
            self.offset += 1
            return y

    model, x = seeded(Counting), rows(32)
    with pytest.warns(qfuse.QfuseWarning, match="changes its arguments"):
        q = qfuse.quantize(model, [x, x])
    with pytest.warns(qfuse.QfuseWarning, match="changes its arguments") as caught:
        first, second = q(x), q(x)
    assert len(caught) == 1
    assert torch.equal(x, rows(32))
    assert model.offset == 0
    assert snr_db(model(x.clone()), first) > 25
    assert snr_db(model(x.clone()), second) > 25


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_float_types(dtype):
    model, x = seeded(Layers, by_item).to(dtype), rows(32).to(dtype)
    q = qfuse.quantize(model, [x])
    assert q(x).dtype == q.dtype == dtype
    assert_quantized(q, model, x)


def with_cond(layers, x):
    if x.abs().sum() > 0:
        x = torch.cond(x[0, 0] > 0, layers[0], layers[1], (x * 2,))
        start = (torch.tensor(0), x)
        x = torch.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, x + layers[2](x)), start)[1]
    return x


def test_torch_cond_inside_the_python():
    data = [rows(32).abs(), -rows(32).abs()]
    model, q = quantized(with_cond, data, count=3)
    assert sum("linear" in ops for _, ops in int8_layers(q)) == 3
    with torch.compiler.set_stance("force_eager"):
        expected = [model(x) for x in data]
    assert all(25 < snr_db(y, q(x)) < 90 for x, y in zip(data, expected, strict=True))


def test_a_compiled_function_inside_is_not_compiled_for_us():
    graphs = []
    double = torch.compile(lambda x: x * 2, backend=lambda graph, _: graphs.append(graph) or graph)
    x = rows(32)
    model, q = quantized(lambda layers, x: double(by_item(layers, x)), [x])
    compiled, result = len(graphs), q(x)
    assert len(graphs) == compiled
    assert snr_db(model(x), result) > 25
    assert graphs
    torch.compiler.reset()


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent = nn.LSTM(16, 16, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

    def forward(self, x):
        return self.encoder(self.recurrent(x)[0] + x) if x.abs().sum() > 0 else x


def test_attention_and_recurrent_layers_at_any_length():
    model = seeded(Sequences)
    q = qfuse.quantize(model, [rows(24, seed).view(4, 6, 16) for seed in range(2)])
    assert "encoder.self_attn" in dict(int8_layers(q))
    assert "recurrent" in dict(int8_layers(q))
    assert not [layer for layer in q.report().layers if layer.engine == "torch"]
    for batch, length in ((1, 9), (3, 1)):
        assert_quantized(q, model, rows(batch * length).view(batch, length, 16))


@pytest.mark.slow
def test_a_detector():
    detection = pytest.importorskip("torchvision.models.detection")
    box_iou = pytest.importorskip("torchvision.ops").box_iou
    torch.manual_seed(0)
    backbone = detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    sizes = {"min_size": 96, "max_size": 128, "rpn_post_nms_top_n_test": 20}
    model = detection.FasterRCNN(backbone, 3, box_score_thresh=0.0, **sizes).eval()
    photos = [torch.rand(3, 96, 96) for _ in range(3)]
    q = qfuse.quantize(model, [([photo],) for photo in photos])
    assert q.report().int8_mac_share > 0.99
    for batch in ([photos[0]], [torch.rand(3, 80, 120), torch.rand(3, 100, 70)]):
        with torch.no_grad():
            expected = model(batch)
        for ours, theirs in zip(q(batch), expected, strict=True):
            assert ours.keys() == theirs.keys()
            assert ours["scores"][0].item() == pytest.approx(theirs["scores"][0].item(), abs=0.05)
            assert box_iou(theirs["boxes"], ours["boxes"]).amax(1).median() > 0.9
