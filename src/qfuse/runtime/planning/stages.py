"""Steps that can compute some lines of a map on their own, and what they need from each other."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from qfuse.ir import Dim
from qfuse.runtime.planning.steps import Arguments, Fields, Step
from qfuse.runtime.planning.views import ITEM_SIZES, Buffer, View, last

CONVOLUTIONS = ("gemm", "depthwise", "winograd")
_CHANNELS_LAST = last(1, 4)


class Access(NamedTuple):
    """A map of [images, channels, lines, pixels], whose pointer is at `path` in a step's fields.

    `channels` is its part of each pixel in the buffer, if that holds nothing but such pixels.
    """

    path: tuple[str, ...]
    view: View
    channels: range | None

    @property
    def item_bytes(self) -> int:
        return ITEM_SIZES[self.view.dtype]

    def has_pixels_of(self, other: "Access") -> bool:
        a, b = self.view, other.view
        plain = self.channels is not None and other.channels is not None
        return plain and (a.dtype, a.strides, a.shape[0]) == (b.dtype, b.strides, b.shape[0])

    def shared_channels(self, other: "Access") -> int:
        a, b = self.channels or range(0), other.channels or range(0)
        return len(range(max(a.start, b.start), min(a.stop, b.stop)))


@dataclass
class Stage:
    """Line i of `y` takes `reach` lines of the first read from i * stride - top on, and line i of
    the others. `fields` are the step's for one image.

    Steps are known by their indices. `sources` has, for each read, the stages that make it up. No
    chain with this stage may start at one of `barred`. `last_use` is the last step that needs `y`.
    """

    step: Step
    fields: Fields
    y: Access
    reads: list[Access]
    stride: int = 1
    reach: int = 1
    top: Dim = 0
    sources: list[list[int]] = field(default_factory=list)
    barred: set[int] = field(default_factory=set)
    last_use: int = 0

    @property
    def images(self) -> Dim:
        return self.y.view.shape[0]

    def reads_own_lines(self, read: int) -> bool:
        """Whether a read takes, from a single stage, just the lines that `y` gets."""
        pointwise = read > 0 or (self.stride, self.reach, self.top) == (1, 1, 0)
        alike = read > 0 or self.reads[0].view.shape[2] == self.y.view.shape[2]
        return pointwise and alike and len(self.sources[read]) == 1


def find_stages(
    steps: Sequence[Step], arguments: Sequence[Arguments], outputs: Sequence[View]
) -> list[Stage | None]:
    """For each step, its stage if it can be one."""
    stages = [_stage(*pair) for pair in zip(steps, arguments, strict=True)]
    # For each buffer: the step, its access if it is a stage, and whether it may write.
    uses: dict[Buffer, list[tuple[int, Access | None, bool]]] = defaultdict(list)
    for index, stage in enumerate(stages):
        if stage is None:
            for _, view in arguments[index].pointers:
                if view.buffer in uses:
                    uses[view.buffer].append((index, None, True))
            continue
        for read in stage.reads:
            stage.sources.append(_find_sources(stage, read, uses[read.view.buffer]))
            uses[read.view.buffer].append((index, read, False))
        # Writing what another stage reads or writes would depend on the order of the bands.
        for other, access, _ in uses[stage.y.view.buffer]:
            if _may_overlap(stage.y, access):
                stage.barred.update(range(other + 1))
        uses[stage.y.view.buffer].append((index, stage.y, True))
    for view in outputs:
        uses[view.buffer].append((len(steps), None, False))
    for stage in filter(None, stages):
        stage.last_use = max(
            index for index, access, _ in uses[stage.y.view.buffer] if _may_overlap(stage.y, access)
        )
    return stages


def _may_overlap(access: Access, other: Access | None) -> bool:
    return other is None or not access.has_pixels_of(other) or access.shared_channels(other) > 0


def _find_sources(
    stage: Stage, read: Access, uses: list[tuple[int, Access | None, bool]]
) -> list[int]:
    """A chain must hold all the stages that make up a map, or none of them."""
    writers = [(i, y) for i, y, writes in uses if writes and y and _may_overlap(read, y)]
    if not writers:
        return []
    first, final = writers[0][0], writers[-1][0]
    alike = all(read.has_pixels_of(y) for _, y in writers)
    if alike and sum(read.shared_channels(y) for _, y in writers) == read.view.shape[1]:
        stage.barred.update(range(first + 1, final + 1))
        return [index for index, _ in writers]
    stage.barred.update(range(final + 1))
    return []


def _stage(step: Step, arguments: Arguments) -> Stage | None:
    if step.kernel in CONVOLUTIONS and step.node.operator.is_spatial:
        stage = _convolution(step)
    elif step.kernel == "pool" and "kernel" in step.node.attrs:
        stage = _pooling(step)
    elif step.kernel in ("map", "copy"):
        stage = _elementwise(step)
    else:
        return None
    if stage is None or stage.y.channels is None:
        return None
    # Any other pointer would have to move with the band too.
    moving = sum(view.buffer.data is None for _, view in arguments.pointers)
    accesses = (stage.y, *stage.reads)
    return stage if moving == sum(a.view.buffer.data is None for a in accesses) else None


def _convolution(step: Step) -> Stage | None:
    fields, window, epilogue = step.fields, step.fields["window"], step.fields["epilogue"]
    stride, taps, gap = (window[name] for name in ("stride_y", "kernel_height", "dilation_y"))
    if not all(isinstance(n, int) for n in (stride, taps, gap)):
        return None
    reads = [_pixels(("x",), fields["x"])]
    if epilogue["residual"]:
        reads.append(_pixels(("epilogue", "residual"), epilogue["residual"]))
    one = {**fields, "images": 1} if "images" in fields else fields
    y = _pixels(("epilogue", "y"), epilogue["y"])
    return Stage(step, one, y, reads, stride, (taps - 1) * gap + 1, window["top"])


def _pooling(step: Step) -> Stage | None:
    fields, down = step.fields, step.fields["down"]
    stride, taps, gap = (down[name] for name in ("stride", "kernel", "dilation"))
    fixed = all(isinstance(n, int) for n in (stride, taps, gap))
    # The kernel takes the padding at the bottom to be that at the top, which a band changes.
    if not fixed or step.node.output.rank != 4 or (down["count_padding"] and down["padding"]):
        return None
    y, x = (_pixels((name,), fields[name]) for name in ("y", "x"))
    reach = (taps - 1) * gap + 1
    return Stage(step, {**fields, "images": 1}, y, [x], stride, reach, down["padding"])


def _elementwise(step: Step) -> Stage | None:
    fields, shape = step.fields, step.fields["y"]["data"].shape
    if len(shape) != 4 or (step.kernel == "copy" and fields["b"]):
        return None
    y, *reads = accesses = [
        _strided((name,), fields[name]["data"].expand(shape)) for name in "yabc" if fields.get(name)
    ]
    strides = [access.view.strides for access in accesses] + [(0,) * 4] * (4 - len(accesses))
    # The lines stay an axis of their own, the third, whose size the chain sets.
    axes = (1, 3, 2)
    walk = {
        "rank": len(axes),
        "shape": [shape[axis] for axis in axes],
        "strides": [steps[axis] for axis in axes for steps in strides],
    }
    return Stage(step, {**fields, "walk": walk}, y, reads)


def _pixels(path: tuple[str, ...], tensor: Fields) -> Access:
    return _with_pitch(path, tensor["data"], tensor["pitch"])


def _strided(path: tuple[str, ...], view: View) -> Access:
    pitch = view.pitch(_CHANNELS_LAST)
    return Access(path, view, None) if pitch is None else _with_pitch(path, view, pitch)


def _with_pitch(path: tuple[str, ...], view: View, pitch: Dim) -> Access:
    """With the strides that a kernel takes from the pitch, also for axes of one element."""
    _, count, lines, pixels = view.shape
    view = view.restride(view.shape, (lines * pixels * pitch, 1, pixels * pitch, pitch))
    first = view.offset
    if isinstance(first, int) and isinstance(count, int) and isinstance(pitch, int):
        return Access(path, view, range(first, first + count) if first + count <= pitch else None)
    return Access(path, view, None)
