"""A whole graph, for fixed shapes, as one list of kernel calls and C's own control flow."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from qfuse.errors import QfuseError
from qfuse.export.c.fixed import works_in_place
from qfuse.export.c.steps import PreparedStep, prepare
from qfuse.ir import Array, Block, Graph, Node, Value
from qfuse.ops import Interpreter, bind_inputs, quant_of
from qfuse.ops.interpreter import bind_sizes
from qfuse.runtime.planning.partition import Partition
from qfuse.runtime.planning.planner import Planner, Target
from qfuse.runtime.planning.steps import Fields
from qfuse.runtime.planning.views import Buffer, View, constant_view, dense, number, row_major


class Jump(NamedTuple):
    """`if`, `else`, `loop`, `until` (which leaves a loop when its condition fails) or `end`."""

    kind: str
    condition: View | None = None


Instruction: TypeAlias = PreparedStep | Jump


def unsupported(node: Node, problem: str, remedy: str) -> QfuseError:
    return QfuseError(f"Cannot export {node.name} to C: {problem}. {remedy}")


def refuse_unsupported(graph: Graph) -> None:
    """Names everything that needs PyTorch, or memory of a size that is not known beforehand."""
    problems = [
        f"{node.name} runs {node.attrs['target']} in PyTorch"
        if node.op == "torch"
        else f"{node.name} takes a size from a tensor's value"
        for node in graph.walk()
        if node.operator.is_control and node.op not in ("if", "while")
    ]
    if problems := list(dict.fromkeys(problems)):
        more = f"; and {len(problems) - 10} more" if len(problems) > 10 else ""
        raise QfuseError(
            f"Cannot export to C: {'; '.join(problems[:10])}{more}. "
            "Move that out of the model, or write it with native operators on fixed shapes."
        )


def views_in(item: Instruction | Fields) -> Iterator[View]:
    fields: Any = item
    if isinstance(item, PreparedStep | Jump):
        fields = item.fields if isinstance(item, PreparedStep) else item._asdict()
    for value in fields.values():
        if isinstance(value, View):
            yield value
        elif isinstance(value, dict):
            yield from views_in(value)


def _fresh(like: View) -> View:
    return dense(like.dtype, like.shape, row_major(len(like.shape)), like.quant)


def _loops(code: Sequence[Instruction]) -> Iterator[range]:
    """Inner loops come before those around them."""
    opened = []
    for index, instruction in enumerate(code):
        kind = instruction.kind if isinstance(instruction, Jump) else None
        if kind in ("if", "loop"):
            opened.append((kind, index))
        elif kind == "end":
            kind, start = opened.pop()
            if kind == "loop":
                yield range(start, index + 1)


def _in_place(
    code: Sequence[Instruction], lives: dict[Buffer, range]
) -> tuple[dict[Buffer, range], dict[Buffer, Buffer]]:
    """Lets a fixed step write over an input that dies with it. Returns the lifetimes and heirs."""
    heirs = {}
    for index, step in enumerate(code):
        if isinstance(step, PreparedStep) and step.fixed and works_in_place(step):
            x, y = step.fields["x"]["data"].buffer, step.fields["epilogue"]["y"]["data"].buffer
            fits = x in lives and y in lives and number(y.size) <= number(x.size)
            if fits and lives[x].stop == index + 1 and lives[y].start == index:
                heirs[x], lives[y] = y, lives[y][1:]
    return lives, heirs


class Program:
    """`inputs` and `outputs` are the caller's memory. `lifetimes` covers all other tensors.

    A tensor's heir takes over its memory during its last step, and counts as alive only after that.
    """

    def __init__(self, graph: Graph, arrays: Sequence[Array], target: Target) -> None:
        self._target, self._symbols = target, bind_inputs(graph, arrays)
        self._groups = Interpreter(graph).schedules
        self._code: list[Instruction] = []
        self._aliases: dict[Buffer, Buffer] = {}
        self.inputs = [dense(a.dtype.name, a.shape, row_major(a.ndim)) for a in arrays]
        results = self._block(graph.body, self.inputs)
        self.outputs = [_fresh(view) for view in results]
        self._deliver(graph.body.end, results, self.outputs, self.inputs)
        self.code = [self._resolved(instruction) for instruction in self._code]
        self.lifetimes, self.heirs = _in_place(self.code, self._lifetimes())

    def with_code(self, code: list[Instruction]) -> "Program":
        """Another program between the same inputs and outputs."""
        other = copy.copy(self)
        other.code = code
        other.lifetimes, other.heirs = _in_place(code, other._lifetimes())
        return other

    @property
    def scratch(self) -> int:
        return max(
            (step.scratch for step in self.code if isinstance(step, PreparedStep)), default=0
        )

    def _block(self, block: Block, given: Sequence[View]) -> list[View]:
        bind_sizes(block.params, given, self._symbols)
        known = dict(zip(block.params, given, strict=True))

        def read(values: Sequence[Value]) -> list[View]:
            return [
                known[v] if v.data is None else constant_view(v.data, quant_of(v)) for v in values
            ]

        for nodes, _ in self._groups[block]:
            if nodes[0].operator.is_control:
                (node,) = nodes
                views = (self._branch if node.op == "if" else self._loop)(node, read(node.operands))
                bind_sizes(node.outputs, views, self._symbols)
                known.update(zip(node.outputs, views, strict=True))
                continue
            partition = Partition(nodes)
            inputs = read(partition.inputs)
            layouts = [(view.shape, view.order) for view in inputs]
            schedule = partition.schedule(self._target, layouts, self._symbols)
            for theirs, ours in zip(schedule.inputs, inputs, strict=True):
                self._aliases[theirs.buffer] = ours.buffer
            self._code += prepare(schedule.steps)
            known.update(zip(partition.outputs, schedule.outputs, strict=True))
        return read(block.results)

    def _branch(self, node: Node, operands: list[View]) -> list[View]:
        outputs: list[View] = []
        for jump, block in zip([Jump("if", operands[0]), Jump("else")], node.blocks, strict=True):
            self._code.append(jump)
            results = self._block(block, operands[1:])
            outputs = outputs or [_fresh(view) for view in results]
            self._deliver(node, results, outputs, operands)
        self._code.append(Jump("end"))
        return outputs

    def _loop(self, node: Node, operands: list[View]) -> list[View]:
        (test, body), count = node.blocks, node.attrs["carried"]
        carried = [_fresh(view) for view in operands[:count]]
        self._deliver(node, operands[:count], carried, operands)
        given = carried + operands[count:]
        self._code.append(Jump("loop"))
        (condition,) = self._block(test, given)
        self._code.append(Jump("until", condition))
        # By way of a second set, since the body may swap the values that it carries.
        renewed = [_fresh(view) for view in carried]
        self._deliver(node, self._block(body, given), renewed, given)
        self._deliver(node, renewed, carried, renewed)
        self._code.append(Jump("end"))
        return carried

    def _deliver(
        self, node: Node, results: list[View], places: list[View], older: Sequence[View]
    ) -> None:
        """Has each result made right in its place, or copies one that exists elsewhere too."""
        taken = {view.buffer for view in older}
        for result, place in zip(results, places, strict=True):
            if result.shape != place.shape:
                shapes = f"a result is {list(place.shape)} or {list(result.shape)}"
                raise unsupported(node, f"{shapes}, depending on the data", "Give it one shape.")
            movable = result.buffer.data is None and result.buffer not in taken
            if movable and result.is_dense(row_major(len(result.shape))):
                self._aliases[result.buffer] = place.buffer
                taken.add(result.buffer)
            else:
                planner = Planner(self._target, set())
                planner.node = node
                planner.copy(result, place)
                self._code += prepare(planner.steps)

    def _resolved(self, item: Any) -> Any:
        """An instruction, or part of one, with each buffer replaced by the one it stands for."""
        if isinstance(item, View):
            while item.buffer in self._aliases:
                item = item._replace(buffer=self._aliases[item.buffer])
            return item
        if isinstance(item, dict):
            return {name: self._resolved(value) for name, value in item.items()}
        if isinstance(item, PreparedStep):
            return item._replace(fields=self._resolved(item.fields))
        return Jump(item.kind, self._resolved(item.condition)) if isinstance(item, Jump) else item

    def _lifetimes(self) -> dict[Buffer, range]:
        external = {view.buffer for view in (*self.inputs, *self.outputs)}
        lives: dict[Buffer, range] = {}
        for index, instruction in enumerate(self.code):
            for buffer in (view.buffer for view in views_in(instruction)):
                if buffer.data is None and buffer not in external:
                    lives[buffer] = range(
                        lives[buffer].start if buffer in lives else index, index + 1
                    )
        # What a loop reads from before it is needed again on the next turn.
        for loop in _loops(self.code):
            for buffer, life in lives.items():
                if life.start < loop.start < life.stop < loop.stop:
                    lives[buffer] = range(life.start, loop.stop)
        return lives
