import operator
import random

import pytest

from qfuse.errors import QfuseError
from qfuse.ir import sizes, symbol

a, b = symbol("a"), symbol("b")
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]


def expression(rng, numbers, depth):
    """A random size, and its value from Python's own integers."""
    if depth == 0:
        name, number = rng.choice("ab_"), rng.randint(-4, 6)
        return (number, number) if name == "_" else (symbol(name), numbers[name])
    (left, x), (right, y) = (expression(rng, numbers, rng.randrange(depth)) for _ in range(2))
    if rng.random() < 0.25:
        name, function = rng.choice([("min", min), ("max", max), ("lt", operator.lt)])
        return sizes.call(name, left, right), int(function(x, y))
    function = rng.choice(ARITHMETIC if y else ARITHMETIC[:3])
    return function(left, right), function(x, y)


def test_random_sizes_evaluate_like_integers_and_survive_their_text():
    rng = random.Random(0)
    for _ in range(2000):
        numbers = {"a": rng.randint(0, 12), "b": rng.randint(1, 12)}
        size, expected = expression(rng, numbers, 4)
        assert sizes.evaluate(size, numbers) == expected
        assert sizes.parse(str(size)) == size


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((a + 1) * (a - 1), a * a - 1),
        (b * a + 2, 2 + a * b),
        (a - a, 0),
        (6 * a * b // (2 * b), 3 * a),
        (4 * a % 2, 0),
        (sizes.count((a, 3, b)), 3 * a * b),
    ],
)
def test_equal_spellings_are_equal(left, right):
    assert left == right
    assert hash(left) == hash(right)


def test_only_a_bare_symbol_has_a_name():
    assert [size.symbol for size in (a, a + 1, 2 * a, a * b, a // 2)] == ["a", *[None] * 4]


def test_nested_attributes_resolve():
    attribute = ((a // 2, 1), ("same", None, b + a))
    assert sizes.symbols_in(attribute) == {"a", "b"}
    assert sizes.resolve(attribute, {"a": 5, "b": 2}) == ((2, 1), ("same", None, 7))


@pytest.mark.parametrize(
    "text",
    [
        "",
        "a +",
        "a ** 9",
        "1.5",
        "True",
        "a.b",
        "exit(1, 2)",
        "min(a)",
        "a*(a + 1)",
        "mod(1, 0)",
        "-" * 9999,
    ],
    ids=lambda text: text[:12],
)
def test_other_text_is_refused(text):
    with pytest.raises(QfuseError, match="not a size"):
        sizes.parse(text)


def test_a_size_that_explodes_is_refused():
    with pytest.raises(QfuseError, match="too complex"):
        sizes.count(symbol(f"a{i}") + 1 for i in range(40))


@pytest.mark.parametrize("size", [a // (b - 2), a * a * a])
def test_a_size_without_a_usable_value_is_our_error(size):
    with pytest.raises(QfuseError, match="divides by zero or overflows"):
        sizes.resolve((1, size), {"a": 2**30, "b": 2})
