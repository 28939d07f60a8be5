"""PReLU, in a layer's epilogue and on its own."""

from support.random_cases import cases

from qfuse import ops
from qfuse.ir import constant

WINDOW = {"stride": (1, 1), "dilation": (1, 1), "padding": ((1, 1), (1, 1))}


def test_in_each_kind_of_layer(check):
    for c in cases(16):
        kind, channels = c.pick("bell", "full", "eighths"), 3 * c.pick(1, 6, 11)
        groups = c.pick(None, 1, 3, channels)
        if groups is None:
            c.weighted("linear", *c.factors(kind, (5, 7), (channels, 7)))
        else:
            factors = c.factors(kind, (1, channels, 9, 12), (channels, channels // groups, 3, 3))
            c.weighted("conv", *factors, groups=groups, **WINDOW)
        layer, slope = c.nodes.pop(), constant(c.elements(channels, "eighths"))
        y = c.add(ops.rebuild(layer, slope=slope, activation="leaky_relu"))
        layer.detach()
        check(c, y)


def test_alone(check):
    for c in cases(8):
        x = c.tensor(c.shape(), c.any_q())
        check(c, c("prelu", x, c.tensor(c.broadcastable(x.shape)), quant=c.any_q()), kernel="map")
