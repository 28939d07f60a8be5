"""Convolutions over three axes, which run as convolutions over two."""

import pytest
from support.random_cases import Case, cases


def draw(c, op, kind, inputs, outputs, groups):
    kernel, stride, dilation = (c.pick(c.between(1, n, 3), (1, 1, 1)) for n in (4, 3, 2))
    padding = c.pick(tuple(c.between(0, 3, 2) for _ in range(3)), ((0, 0),) * 3)
    attrs = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    reaches = [(k - 1) * d + 1 - sum(p) for k, d, p in zip(kernel, dilation, padding, strict=True)]
    if op == "conv_transpose":
        reaches = [2 - reach for reach in reaches]
        attrs["output_padding"] = tuple(c.between(0, step - 1) for step in stride)
    x_shape = (c.between(1, 2), groups * inputs, *[max(n, 1) + c.between(0, 3) for n in reaches])
    return c.weighted(op, *c.factors(kind, x_shape, (groups * outputs, inputs, *kernel)), **attrs)


@pytest.mark.parametrize(("op", "count"), [("conv", 30), ("conv_transpose", 8)])
def test_any_window_and_groups(check, op, count):
    for c in cases(count):
        channels = c.pick((1, 8, 1), (4, 17, 1), (3, 2, 3), (1, 1, 9), (1, 2, 4))
        check(c, draw(c, op, c.pick("narrow", "full", "eighths"), *channels))


@pytest.mark.parametrize(("groups", "kernel"), [(1, "winograd"), (32, "depthwise")])
def test_the_special_kernels_serve(check, groups, kernel):
    c = Case(0)
    factors = c.factors("bell", (1, 32, 2, 16, 16), (32, 32 // groups, 3, 3, 3))
    window = {"stride": (1,) * 3, "dilation": (1,) * 3, "padding": ((1, 1),) * 3}
    y = c.weighted("conv", *factors, groups=groups, **window)
    check(c, y, kernel=lambda isa: kernel if groups > 1 or isa.name == "avx2" else None)
