"""Small models from many fields, each with a source of inputs in that field's own units.

Weights are random, but scaled as training would leave them: batch norms hold the statistics of
the data, and a layer that reads raw inputs counts each of them about equally.
"""

import math

import torch
import torch.nn.functional as F
from support.checks import Net
from torch import nn

MODELS = {}


def model(function):
    """Registers a function that returns a model and a maker of batches."""
    MODELS[function.__name__] = function
    return function


@torch.no_grad()
def build(name, seed=0):
    """The model with its batch norms fitted, and a function that makes a tuple of inputs."""
    torch.manual_seed(seed)
    net, make = MODELS[name]()

    def batch():
        made = make()
        return made if isinstance(made, tuple) else (made,)

    for norm in net.modules():
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
            norm.momentum = None
            norm.train()
    for _ in range(8):
        net(*batch())
    return net.eval(), batch


def mlp(*sizes, act=nn.ReLU):
    parts = [part for i in range(len(sizes) - 1) for part in (nn.Linear(*sizes[i : i + 2]), act())]
    return nn.Sequential(*parts[:-1])


def unit1(inputs, outputs, kernel, act=nn.ReLU, **options):
    conv = nn.Conv1d(inputs, outputs, kernel, **{"padding": kernel // 2, **options})
    return nn.Sequential(conv, nn.BatchNorm1d(outputs), act())


def unit2(inputs, outputs, kernel=3, act=nn.ReLU, **options):
    conv = nn.Conv2d(inputs, outputs, kernel, **{"padding": kernel // 2, **options})
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), act())


def whitened(layer, x):
    """The layer, as if it standardised each channel of inputs like `x` first."""
    rows = x if isinstance(layer, nn.Linear) else x.movedim(1, -1)
    spread, mean = torch.std_mean(rows.flatten(0, -2), 0)
    trailing = [1] * (layer.weight.dim() - 2)
    layer.weight /= spread.view(-1, *trailing)
    layer.bias -= (layer.weight * mean.view(-1, *trailing)).flatten(1).sum(1)
    return layer


def uniform(low, high, *shape):
    return torch.rand(shape) * (high - low) + low


def walk(*shape):
    """Random walks along the last axis, which end about 1 from where they start."""
    return torch.randn(shape).cumsum(-1) / math.sqrt(shape[-1])


def tones(batch, length):
    """Harmonics and noise, at levels from a whisper to a shout."""
    phase = torch.arange(length) * uniform(0.05, 0.3, batch, 1, 1) * torch.arange(1, 6)[:, None]
    sound = (phase.sin() * torch.rand(batch, 5, 1)).sum(1) + 0.3 * torch.randn(batch, length)
    return sound * 10 ** uniform(-2, -0.7, batch, 1)


def blobs(batch, channels, size):
    """Smooth images with a spread of about 1."""
    coarse = torch.randn(batch, channels, size // 4, size // 4)
    smooth = F.interpolate(coarse, size=size, mode="bilinear")
    return 1.4 * smooth + 0.1 * torch.randn_like(smooth)


# Audio


@model
def keyword_spotter_on_log_mels():
    net = nn.Sequential(
        unit2(1, 24, stride=2), unit2(24, 24, groups=24), unit2(24, 32, 1),
        nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(128, 12),
    )  # fmt: skip
    return net, lambda: blobs(8, 1, 24) * 12 - torch.linspace(30, 70, 24)[:, None]


@model
def classifier_of_16_bit_samples():
    def body(m, pcm):
        return m.head(m.convs(pcm[:, None] / 32768).amax(2))

    convs = nn.Sequential(unit1(1, 16, 31, stride=8), unit1(16, 32, 5, stride=2), unit1(32, 32, 3))
    return Net(body, convs=convs, head=nn.Linear(32, 8)), lambda: (tones(8, 1024) * 32768).round()


@model
def spectral_mask_denoiser():
    def body(m, magnitude):
        return magnitude * m.net(torch.log(magnitude + 1e-4)).sigmoid()

    net = nn.Sequential(unit1(33, 48, 3), unit1(48, 48, 3), nn.Conv1d(48, 33, 1))
    slope = torch.logspace(1, -2, 33)[:, None]
    return Net(body, net=net), lambda: torch.randn(4, 33, 30).exp() * slope


@model
def learned_filter_bank_with_a_logarithm():
    def body(m, x):
        return m.head(m.net(torch.log(m.bank(x[:, None]).square() + 1e-6)).mean(2))

    net = nn.Sequential(unit1(16, 64, 5), unit1(64, 64, 3))
    bank = nn.Conv1d(1, 16, 32, stride=16, bias=False)
    return Net(body, bank=bank, net=net, head=nn.Linear(64, 6)), lambda: tones(8, 512)


@model
def gated_waveform_enhancer():
    def body(m, x):
        h = m.front(x)
        for layer in m.layers:
            signal, gate = layer(h).chunk(2, 1)
            h = h + signal.tanh() * gate.sigmoid()
        return x + 0.05 * m.out(h)

    layers = nn.ModuleList(nn.Conv1d(16, 32, 3, padding=d, dilation=d) for d in (1, 2, 4))
    net = Net(body, front=unit1(1, 16, 5), layers=layers, out=nn.Conv1d(16, 1, 1))
    return net, lambda: tones(4, 256)[:, None]


@model
def speaker_embedding_with_statistics_pooling():
    def body(m, x):
        h = m.frames(x - x.mean(2, keepdim=True))
        return F.normalize(m.head(torch.cat([h.mean(2), h.std(2)], 1)))

    frames = nn.Sequential(unit1(20, 48, 5), unit1(48, 48, 3), unit1(48, 64, 1))
    spread = 40 / torch.arange(1, 21)[:, None]
    net = Net(body, frames=frames, head=nn.Linear(128, 32))
    return net, lambda: (walk(8, 20, 40) + torch.randn(8, 20, 1) * 2) * spread


# Time series


@model
def forecaster_with_reversible_normalisation():
    def body(m, x):
        mean, spread = x.mean(1, keepdim=True), x.std(1, keepdim=True) + 1e-5
        return m.net((x - mean) / spread) * spread + mean

    return Net(body, net=mlp(48, 96, 96, 12)), lambda: 5000 + 300 * walk(16, 48)


@model
def price_forecast_added_to_the_last_value():
    def body(m, x):
        return m.net(x - x[:, -1:]) + x[:, -1:]

    return Net(body, net=mlp(32, 64, 64, 8)), lambda: 180 + 2 * walk(16, 32)


@model
def doubly_residual_forecaster():
    def body(m, x):
        rest, forecast = x / 1000, 0
        for block in m.blocks:
            past, future = block(rest).split([24, 6], 1)
            rest, forecast = rest - past, forecast + future
        return forecast * 1000

    blocks = nn.ModuleList(mlp(24, 64, 64, 30) for _ in range(3))
    return Net(body, blocks=blocks), lambda: 900 + 400 * walk(16, 24)


@model
def weather_station_convolutions():
    def make():
        # Pascals, kelvins, relative humidity, metres a second and metres of rain.
        spread = torch.tensor([800, 8, 0.2, 3, 0.002])[:, None]
        return walk(8, 5, 48) * spread + torch.tensor([101300, 285, 0.6, 5, 0.001])[:, None]

    first = whitened(nn.Conv1d(5, 32, 3), make())
    rest = unit1(32, 32, 3, dilation=2), unit1(32, 32, 3, dilation=4), nn.Conv1d(32, 4, 1)
    return nn.Sequential(first, nn.ReLU(), *rest), make


@model
def activity_from_accelerometer_and_gyroscope():
    def body(m, acceleration, rotation):
        return m.head(m.net(torch.cat([acceleration, rotation], 1)).mean(2))

    def make():
        gravity = 9.81 * F.normalize(torch.randn(8, 3, 1))
        return gravity + walk(8, 3, 64), 120 * walk(8, 3, 64)

    net = nn.Sequential(nn.BatchNorm1d(6), unit1(6, 32, 5), nn.MaxPool1d(2), unit1(32, 48, 3))
    return Net(body, net=net, head=nn.Linear(48, 6)), make


@model
def patch_transformer_with_a_mean_and_a_spread():
    def body(m, x):
        tokens = m.embed(((x - 230) / 4).unflatten(1, (8, 8))) + m.positions
        mean, spread = m.head(m.encoder(tokens).flatten(1)).chunk(2, 1)
        return torch.cat([mean * 4 + 230, F.softplus(spread) * 0.1], 1)

    parts = {
        "embed": nn.Linear(8, 64),
        "positions": torch.randn(8, 64) * 0.1,
        "encoder": nn.TransformerEncoderLayer(64, 4, 128, batch_first=True),
        "head": nn.Linear(512, 8),
    }
    return Net(body, **parts), lambda: 230 + 4 * walk(8, 64)


# Recommendation


def counts(*shape):
    """Clicks and views, which have a long tail."""
    return (torch.randn(shape) * 1.5 + 3).exp().floor()


@model
def click_model_with_pairwise_interactions():
    def body(m, dense, ids):
        own = m.bottom(torch.log(dense + 1))
        vectors = torch.cat([own[:, None], m.table(ids)], 1)
        return m.top(torch.cat([own, (vectors @ vectors.mT).flatten(1)], 1)).sigmoid()

    parts = {"bottom": mlp(13, 64, 16), "table": nn.Embedding(500, 16), "top": mlp(52, 128, 64, 1)}
    return Net(body, **parts), lambda: (counts(32, 13), torch.randint(500, (32, 5)))


@model
def factorisation_machine_beside_a_network():
    def body(m, ids):
        v = m.factors(ids)
        pairs = (v.sum(1).square() - v.square().sum(1)).sum(1, keepdim=True) / 2
        return m.linear(ids).sum(1) + pairs + m.deep(v.flatten(1))

    factors, linear = nn.Embedding(300, 8), nn.Embedding(300, 1)
    factors.weight *= 0.2
    linear.weight *= 0.1
    net = Net(body, factors=factors, linear=linear, deep=mlp(48, 64, 32, 1))
    return net, lambda: torch.randint(300, (32, 6))


@model
def two_towers_with_age_and_income():
    def body(m, user, profile, item):
        left = F.normalize(m.user(torch.cat([m.users(user), m.norm(profile)], 1)))
        return 20 * (left * F.normalize(m.item(m.items(item)))).sum(1)

    def make():
        profile = torch.stack([uniform(18, 80, 32), 4e4 * (torch.randn(32) / 2).exp()], 1)
        return torch.randint(200, (32,)), profile, torch.randint(200, (32,))

    tables = {"users": nn.Embedding(200, 14), "items": nn.Embedding(200, 16)}
    return Net(
        body, **tables, norm=nn.BatchNorm1d(2), user=mlp(16, 64, 32), item=mlp(16, 64, 32)
    ), make


@model
def cross_network_on_raw_columns():
    def body(m, x):
        first = h = m.norm(x)
        for layer in m.cross:
            h = first * layer(h) + h
        return m.head(torch.cat([h, m.deep(first)], 1))

    cross = nn.ModuleList(nn.Linear(24, 24) for _ in range(3))
    net = Net(
        body, norm=nn.BatchNorm1d(24), cross=cross, deep=mlp(24, 64, 32), head=nn.Linear(56, 1)
    )
    return net, lambda: (torch.randn(32, 24) + 3) * torch.logspace(-2, 5, 24)


@model
def ratings_about_a_global_mean():
    def body(m, user, item):
        u, v = m.users(user), m.items(item)
        return 3.6 + m.head(torch.cat([u * v, m.net(torch.cat([u, v], 1))], 1))

    tables = {"users": nn.Embedding(300, 16), "items": nn.Embedding(300, 16)}
    net = Net(body, **tables, net=mlp(32, 64, 16), head=nn.Linear(32, 1))
    return net, lambda: (torch.randint(300, (32,)), torch.randint(300, (32,)))


# Medicine


@model
def electrocardiogram_in_microvolts():
    def body(m, x):
        h = m.stem(x)
        return m.head(F.relu(h + m.block(h)).amax(2))

    def make():
        beats = (torch.arange(256) * uniform(0.05, 0.1, 8, 1, 1)).sin() ** 64
        return 1200 * beats * torch.randn(8, 4, 1) + 300 * walk(8, 4, 256)

    block = nn.Sequential(unit1(24, 24, 7), unit1(24, 24, 7, nn.Identity))
    return Net(body, stem=unit1(4, 24, 15, stride=4), block=block, head=nn.Linear(24, 5)), make


@model
def segmentation_in_hounsfield_units():
    def body(m, x):
        skip = m.down((x.clamp(-160, 240) - 40) / 200)
        up = F.interpolate(m.middle(F.max_pool2d(skip, 2)), scale_factor=2)
        return m.head(m.up(torch.cat([skip, up], 1)))

    def make():
        tissue = blobs(2, 1, 32)
        return torch.where(tissue < -1, -1000, torch.where(tissue > 1.5, 900, 60 * tissue + 40))

    parts = {"down": unit2(1, 12), "middle": unit2(12, 24), "up": unit2(36, 12)}
    return Net(body, **parts, head=nn.Conv2d(12, 3, 1)), make


@model
def residual_denoiser_of_magnetic_resonance():
    def body(m, x):
        return x - 30 * m.net(x / 1000)

    net = nn.Sequential(unit2(1, 16), unit2(16, 16), nn.Conv2d(16, 1, 3, padding=1))
    return Net(body, net=net), lambda: 1500 + 400 * blobs(2, 1, 32)


@model
def risk_from_laboratory_values():
    def make():
        # From pH and troponin to platelets in a microlitre.
        usual = torch.tensor([7.4, 0.02, 1.0, 4.2, 37, 98, 140, 120, 7500, 250000])
        share = torch.tensor([0.005, 0.8, 0.3, 0.1, 0.015, 0.02, 0.02, 0.15, 0.3, 0.25])
        return usual * (share * torch.randn(32, 10)).exp()

    first = whitened(nn.Linear(10, 48), torch.cat([make() for _ in range(8)]))
    return nn.Sequential(first, nn.SELU(), mlp(48, 48, 3, act=nn.SELU), nn.Softmax(1)), make


@model
def electroencephalogram_in_volts():
    net = nn.Sequential(
        nn.Conv2d(1, 8, (1, 17), padding=(0, 8), bias=False), nn.BatchNorm2d(8, eps=1e-14),
        nn.Conv2d(8, 16, (8, 1), groups=8), nn.BatchNorm2d(16), nn.ELU(), nn.AvgPool2d((1, 4)),
        unit2(16, 16, 1, nn.ELU), nn.AvgPool2d((1, 4)), nn.Flatten(), nn.Linear(64, 4),
    )  # fmt: skip
    return net, lambda: 3e-5 * walk(8, 1, 8, 64) + 1e-5 * torch.randn(8, 1, 8, 64)


# Point clouds


@model
def point_classifier_with_a_learned_rotation():
    def body(m, points):
        turn = m.turn(m.look(points).amax(2)).view(-1, 3, 3) * 0.2 + m.eye
        return m.head(m.features(turn @ points).amax(2))

    features = nn.Sequential(unit1(3, 32, 1), unit1(32, 96, 1))
    parts = {"look": unit1(3, 32, 1), "turn": nn.Linear(32, 9), "eye": torch.eye(3)}
    net = Net(body, **parts, features=features, head=mlp(96, 48, 10))
    return net, lambda: torch.randn(8, 3, 64) * uniform(0.1, 1, 8, 3, 1)


@model
def lidar_segmentation_in_map_coordinates():
    def body(m, points):
        place = points[:, :3] - points[:, :3].mean(2, keepdim=True)
        local = m.local(torch.cat([place, points[:, 3:]], 1))
        return m.head(torch.cat([local, m.whole(local).amax(2, keepdim=True).expand_as(local)], 1))

    def make():
        place = torch.randn(4, 3, 96) * torch.tensor([30, 30, 1.5])[:, None]
        return torch.cat([place + uniform(-4000, 4000, 4, 3, 1), torch.rand(4, 1, 96)], 1)

    local = nn.Sequential(nn.BatchNorm1d(4), unit1(4, 32, 1))
    head = nn.Sequential(unit1(64, 32, 1), nn.Conv1d(32, 5, 1))
    return Net(body, local=local, whole=unit1(32, 32, 1), head=head), make


@model
def distance_field_with_fourier_features():
    def body(m, points):
        angles = (points[..., None] * m.frequencies).flatten(1)
        return m.net(torch.cat([points, angles.sin(), angles.cos()], 1))

    net = Net(body, frequencies=math.pi * 2.0 ** torch.arange(6), net=mlp(39, 64, 64, 1))
    return net, lambda: uniform(-1, 1, 64, 3)


@model
def boxes_voted_by_points():
    def body(m, points):
        offset, size, score = m.net(points).split([3, 3, 1], 1)
        return torch.cat([points + 0.3 * offset, size.exp(), score.sigmoid()], 1)

    net = nn.Sequential(unit1(3, 32, 1), unit1(32, 32, 1), nn.Conv1d(32, 7, 1))
    return Net(body, net=net), lambda: uniform(-50, 50, 4, 3, 64)


# Control


def joints():
    """Angles in radians, speeds in radians a second, and contact forces in newtons."""
    spread = torch.tensor([0.3] * 6 + [8.0] * 6 + [400.0] * 4)
    return torch.randn(32, 16) * spread + spread * (torch.arange(16) >= 12) * 2


@model
def policy_with_clipped_observations():
    def body(m, x):
        h = m.trunk(((x - m.mean) / (m.variance + 1e-8).sqrt()).clamp(-10, 10))
        return m.actor(h).tanh() * 40, m.critic(h) * 100

    variance, mean = torch.var_mean(joints(), 0)
    trunk = nn.Sequential(mlp(16, 64, 64, act=nn.Tanh), nn.Tanh())
    heads = {"actor": nn.Linear(64, 6), "critic": nn.Linear(64, 1)}
    return Net(body, mean=mean, variance=variance, trunk=trunk, **heads), joints


@model
def dynamics_integrated_over_four_steps():
    def body(m, state, torque):
        start = state
        for _ in range(4):
            state = state + 0.01 * m.spread * m.net(torch.cat([state / m.spread, torque / 40], 1))
        return (state - start) / m.spread

    net = Net(body, spread=joints().std(0), net=mlp(22, 64, 64, 16, act=nn.SiLU))
    return net, lambda: (joints(), uniform(-40, 40, 32, 6))


@model
def duelling_values_from_pixels():
    def body(m, frames):
        h = m.trunk(frames / 255).flatten(1)
        advantage = m.advantage(h)
        return 50 + m.value(h) + advantage - advantage.mean(1, keepdim=True)

    trunk = nn.Sequential(unit2(4, 16, 5, stride=4), unit2(16, 16, stride=2))
    net = Net(body, trunk=trunk, value=mlp(256, 32, 1), advantage=mlp(256, 32, 6))
    return net, lambda: (110 + 50 * blobs(8, 4, 32)).clamp(0, 255).round()


@model
def steering_from_ranges_and_speed():
    def body(m, ranges, speed):
        seen = m.scan(1 / ranges[:, None]).flatten(1)
        angle, target = m.head(torch.cat([seen, speed / 30], 1)).chunk(2, 1)
        return torch.cat([0.4 * angle.tanh(), speed + target], 1)

    scan = nn.Sequential(unit1(1, 12, 7, stride=4), unit1(12, 16, 5, stride=4))
    net = Net(body, scan=scan, head=mlp(129, 64, 2))
    return net, lambda: ((1.5 * walk(16, 128) + 1.5).exp().clamp(0.2, 30), uniform(0, 30, 16, 1))
