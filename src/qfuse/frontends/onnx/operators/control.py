"""If, Loop and Scan, as the graph's `if` and `while`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from qfuse.format.rules import MAX_NODES
from qfuse.frontends.onnx.builder import Builder, axis_in, translates
from qfuse.ir import Block, Dim, Node, Value
from qfuse.ir.sizes import count, symbols_in
from qfuse.ops.graph_builder import need
from qfuse.ops.registry import ShapeError, require

# A nested graph: called with its inputs, it adds its nodes to the builder and gives its results.
Subgraph: TypeAlias = Callable[..., list[Any]]
# Exporters give a loop without a count one beyond this.
_ENDLESS = 2**31 - 1


def _enclose(blocks: Sequence[Block]) -> list[Value]:
    """Gives all the blocks a parameter for each outer value that one reads, and lists those."""
    outer: dict[Value, None] = {}
    for block in blocks:
        own = {*block.params, *(value for node in block.nodes for value in node.outputs)}
        read = [value for node in (*block.nodes, block.end) for value in node.operands]
        outer |= {value: None for value in read if value.data is None and value not in own}
    for block in blocks:
        inside = {*block.nodes, block.end}
        for value in outer:
            block.params.append(param := value.like())
            value.replace_with(param, only=[user for user in value.users if user in inside])
    return list(outer)


def _discard(*blocks: Block) -> None:
    for block in blocks:
        for node in (*block.nodes, block.end):
            node.detach()


def _pruned(params: Sequence[Value], nodes: list[Node], results: Sequence[Value]) -> Block:
    block = Block(params, nodes, results)
    block.prune()
    return block


@translates("If")
def branch(b: Builder, condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> Any:
    """Where the branches give different ranks or sequences, the first batch settles which runs."""
    if condition.data is None:
        if (outputs := _as_node(b, condition, then_branch, else_branch)) is not None:
            return tuple(outputs)
        if (known := b.known_sizes(condition)) is not None:
            condition = b.cast(b.symbols.assume("ne", known[0], 0), "bool")
    taken = b.array(condition, "result's rank").item()
    return tuple(then_branch() if taken else else_branch())


def _as_node(b: Builder, condition: Value, *branches: Subgraph) -> list[Value] | None:
    visible, blocks = {*b.symbols.examples, *b.symbols.bound}, []
    for run in branches:
        with b.nested() as nodes:
            try:
                results = run()
            except ShapeError:  # It is the branch for other sizes.
                results = [None]
        tensors = all(isinstance(result, Value) for result in results)
        blocks.append(_pruned([], nodes, results if tensors else []))
    first, second = ([(v.dtype, v.rank) for v in block.results] for block in blocks)
    if not first or first != second:
        _discard(*blocks)
        return None
    outputs = []
    for pair in zip(*(block.results for block in blocks), strict=True):
        sizes = zip(*(value.shape for value in pair), strict=True)
        shape = [
            m if m == n and symbols_in(m) <= visible else b.symbols.unknown() for m, n in sizes
        ]
        outputs.append(b.typed(Value(pair[0].dtype, tuple(shape)), b.type_of(pair[0])))
    b.nodes.append(Node("if", [condition, *_enclose(blocks)], outputs, {}, blocks))
    return outputs


def repeat(
    b: Builder,
    initial: Sequence[Value],
    goes_on: Callable[..., Value],
    step: Callable[..., list[Value]],
    trips: Dim | None = None,
) -> list[Value]:
    """A loop's last state, and then, stacked, whatever else each step gives.

    `goes_on` and `step` take the count of steps so far and the state. `trips` is their number.
    """
    initial = [b.cast(0, "int64"), *initial]
    visible = {*b.symbols.examples, *b.symbols.bound}
    body = _steady_body(b, initial, step)
    state, rows = body.params, body.results[len(initial) :]
    # A row whose sizes only the step knows is stacked flat, and its shape is carried too.
    ragged = [row for row in rows if not symbols_in(row.shape) <= visible]
    forms = [() if row in ragged else row.shape for row in rows]
    empty = [b.full((0, *form), 0, row.dtype) for row, form in zip(rows, forms, strict=True)]
    carried = [*initial, *empty, *(b.vector([0] * row.rank) for row in ragged)]
    stacks = [Value(v.dtype, (b.symbols.unknown(), *v.shape[1:])) for v in empty]
    with b.nested() as nodes:
        grown = [
            b.cat([stack, b.reshape(row, (count(row.shape) if row in ragged else 1, *form))], 0)
            for stack, row, form in zip(stacks, rows, forms, strict=True)
        ]
        shapes = [b.vector(row.shape) for row in ragged]
    body.params = [*state, *stacks, *(shape.like() for shape in shapes)]
    body.nodes += nodes
    body.results = [*body.results[: len(initial)], *grown, *shapes]
    params = [param.like() for param in body.params]
    with b.nested() as nodes:
        test = _pruned(params, nodes, [goes_on(*params[: len(initial)])])
    outputs = [
        Value(
            v.dtype, tuple(n if symbols_in(n) <= visible else b.symbols.unknown() for n in v.shape)
        )
        for v in body.params
    ]
    operands, attrs = [*carried, *_enclose([test, body])], {"carried": len(carried)}
    b.nodes.append(Node("while", operands, outputs, attrs, [test, body]))
    last_shapes = dict(zip(ragged, outputs[len(initial) + len(rows) :], strict=True))
    steps = [trips] if trips is not None else b.sizes(outputs[0]) if rows else []
    stacked = [
        b.reshape(stack, (*steps, *(b.sizes(last_shapes[row]) if row in ragged else row.shape)))
        for stack, row in zip(outputs[len(initial) :], rows, strict=False)
    ]
    return [*outputs[1 : len(initial)], *stacked]


def _steady_body(b: Builder, initial: list[Value], step: Callable[..., list[Value]]) -> Block:
    """A size of the state that a step changes gets a symbol, and the step is translated again."""
    shapes = [value.shape for value in initial]
    free: set[Dim] = set()
    while True:
        state = [Value(value.dtype, shape) for value, shape in zip(initial, shapes, strict=True)]
        with b.nested() as nodes:
            results = [b.apply("add", state[0], 1), *step(*state)]
        need(all(isinstance(result, Value) for result in results), "it makes a sequence")
        body, steady = _pruned(state, nodes, results), list(shapes)
        for at, (before, after) in enumerate(zip(state, results, strict=False)):
            need(before.rank == after.rank, "its state changes its rank")
            sizes = zip(before.shape, after.shape, strict=True)
            shapes[at] = tuple(m if m == n or m in free else b.symbols.unknown() for m, n in sizes)
            free |= set(shapes[at]) - set(before.shape)
        if shapes == steady:
            return body
        _discard(body)


@translates("Loop")
def loop(
    b: Builder, trips: Value | None = None, start: Value | None = None, *state: Any, body: Subgraph
) -> tuple[Any, ...]:
    start = b.cast(True, "bool") if start is None else b.reshape(start, ())
    if not all(isinstance(item, Value) for item in state):
        return _unrolled(b, trips, start, list(state), body)
    endless = trips is None or (trips.data is not None and trips.data.item() >= _ENDLESS)
    limit = None if trips is None or endless else b.reshape(trips, ())

    def goes_on(index: Value, condition: Value, *rest: Value) -> Value:
        return (
            condition if limit is None else b.apply("and", condition, b.apply("lt", index, limit))
        )

    def step(*inputs: Value) -> list[Value]:
        condition, *rest = body(*inputs)
        # An exporter may declare a state as a scalar, and compute it as a vector of one.
        kept = [
            b.reshape(new, old.shape)
            if isinstance(new, Value) and {new.shape, old.shape} == {(), (1,)}
            else new
            for old, new in zip(inputs[2:], rest, strict=False)
        ]
        return [b.reshape(condition, ()), *kept, *rest[len(kept) :]]

    return tuple(repeat(b, [start, *state], goes_on, step)[1:])


def _unrolled(
    b: Builder, trips: Value | None, condition: Value, state: list[Any], body: Subgraph
) -> tuple[Any, ...]:
    """The graph has no sequences, so a loop over one must have a known number of steps."""
    name, rows = "sequence's length", list[list[Value]]()
    most = MAX_NODES if trips is None else b.integer(trips, name)
    while len(rows) < most and b.array(condition, name).item():
        need(len(b.nodes) + len(rows) < MAX_NODES // 2, "it makes too long a sequence")
        condition, *results = body(b.cast(len(rows), "int64"), condition, *state)
        state = results[: len(state)]
        rows.append(results[len(state) :])
    stacks = [
        b.cat([b.unsqueeze(row, 0) for row in column], 0) for column in zip(*rows, strict=True)
    ]
    return *state, *stacks


@translates("Scan")
def scan(
    b: Builder,
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Value, ...]:
    require(0 < num_scan_inputs <= len(inputs), "it has nothing to scan")
    carried = len(inputs) - num_scan_inputs
    series = list(inputs[carried:])
    for at, axis in enumerate(scan_input_axes):
        x, axis = series[at], axis_in(axis, series[at].rank)
        series[at] = b.permute(x, [axis, *range(axis), *range(axis + 1, x.rank)])
    results = scan_rows(b, inputs[:carried], _directed(b, series, scan_input_directions), body)
    stacks = _directed(b, results[carried:], scan_output_directions)
    for at, axis in enumerate(scan_output_axes):
        y, axis = stacks[at], axis_in(axis, stacks[at].rank)
        stacks[at] = b.permute(y, [*range(1, axis + 1), 0, *range(axis + 1, y.rank)])
    return *results[:carried], *stacks


def scan_rows(
    b: Builder, state: Sequence[Value], series: Sequence[Value], body: Subgraph
) -> list[Value]:
    """Calls `body` with the state and a row of each series, for every row."""
    trips = series[0].shape[0]

    def step(index: Value, *state: Value) -> list[Value]:
        return body(*state, *(b.op("index", x, index) for x in series))

    return repeat(b, state, lambda index, *state: b.apply("lt", index, trips), step, trips)


def _directed(b: Builder, series: Sequence[Value], directions: Sequence[int]) -> list[Value]:
    backward = {at for at, direction in enumerate(directions) if direction}
    return [
        b.slice(x, 0, x.shape[0] - 1, x.shape[0], -1) if at in backward else x
        for at, x in enumerate(series)
    ]
