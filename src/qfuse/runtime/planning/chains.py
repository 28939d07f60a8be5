"""Joins neighbouring steps into chains, which `csrc/operators/chain.h` runs band by band."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from qfuse.ir import Size
from qfuse.ir.sizes import call, evaluate
from qfuse.runtime.planning.chain_costs import Chain, cheapest_chains
from qfuse.runtime.planning.partition import Schedule, lifetimes
from qfuse.runtime.planning.planner import BATCH, Target
from qfuse.runtime.planning.stages import Access, Stage, find_stages
from qfuse.runtime.planning.steps import LAYOUTS, Fields, Step
from qfuse.runtime.planning.views import Buffer


def chained(
    schedule: Schedule, target: Target, example: Mapping[str, int], typical: Mapping[str, int]
) -> Schedule:
    """The schedule with the chains that pay at the `typical` sizes, and the `example`'s batch."""
    stages = find_stages(schedule.steps, schedule.arguments, schedule.outputs)
    linked = [stage for stage in stages if stage and any(stage.sources)]
    if not linked:
        return schedule
    choices, sizes = list(schedule.choices), dict(typical)
    for images in dict.fromkeys(stage.images for stage in linked):
        if isinstance(images, Size) and images.symbol:
            many = call("le", BATCH, images)
            choices.append(many if evaluate(many, example) else 1 - many)
            sizes[images.symbol] = example[images.symbol] if evaluate(many, example) else 1
    steps, arguments = list(schedule.steps), list(schedule.arguments)
    for chain in reversed(cheapest_chains(stages, target, sizes)):
        step = _chain_step(stages, chain)
        steps[chain.start : chain.stop] = [step]
        arguments[chain.start : chain.stop] = [step.flatten()]
    external = {view.buffer for view in (*schedule.inputs, *schedule.outputs)}
    return dataclasses.replace(
        schedule,
        steps=steps,
        arguments=arguments,
        lifetimes=lifetimes(arguments, external),
        choices=choices,
    )


def _chain_step(stages: Sequence[Stage | None], chain: Chain) -> Step:
    start = chain.start
    members = list(filter(None, stages[start : chain.stop]))
    inner = {i for stage in members for sources in stage.sources for i in sources if i >= start}
    # Stages of which a band may need more than its own share.
    shifted: set[int] = set()
    for index, stage in reversed(list(enumerate(members, start))):
        for which, sources in enumerate(stage.sources):
            if index in shifted or not stage.reads_own_lines(which):
                shifted.update(sources)
    whole = {i for i, s in enumerate(members, start) if s.last_use >= chain.stop or i not in inner}
    windowed = inner - (whole - shifted)
    windows: dict[tuple[Buffer, Any], int] = {}

    def window_of(access: Access, opener: int) -> int:
        return windows.setdefault((access.view.buffer, access.view.strides), opener - start + 1)

    parts = []
    for index, stage in enumerate(members, start):
        y = stage.y
        accesses = [(y, window_of(y, index) if index in windowed else 0, 0)]
        for read, sources in zip(stage.reads, stage.sources, strict=True):
            bits = sum(1 << (source - start) for source in sources if source in windowed)
            accesses.append((read, window_of(read, index) if bits else 0, bits))
        parts.append(_link(stage, accesses, index in whole))
    fields = {"stages": len(members), "images": members[0].images, "band_lines": chain.band_lines}
    return Step(members[0].step.node, "chain", fields, stages=tuple(parts))


def _link(
    stage: Stage, accesses: list[tuple[Access, int, int]], whole: bool
) -> tuple[Fields, Step]:
    """The link, and the step that follows it. Each access has its window and its sources."""
    layout, fields, y = LAYOUTS[stage.step.kernel], stage.fields, stage.y
    link: dict[str, Any] = {
        "kernel": layout.number,
        "argument_bytes": layout.struct.size,
        "lines": y.view.shape[2],
        "input_lines": stage.reads[0].view.shape[2],
        "stride": stage.stride,
        "reach": stage.reach,
        "top": stage.top,
        "whole": whole,
        "map": y.view if whole else None,
        "channel_bytes": y.view.shape[1] * y.item_bytes,
        "pixel_bytes": y.view.strides[3] * y.item_bytes,
    }
    for name, (access, window, sources) in zip("yabc", accesses, strict=False):
        path = (*access.path, "data")
        link[name] = {
            "used": True,
            "field": layout.offset_of(path),
            "line_bytes": access.view.strides[2] * access.item_bytes,
            "image_bytes": access.view.strides[0] * access.item_bytes,
            "window": window,
            "sources": sources,
        }
        if window:
            fields = _replaced(fields, path, access.view.offset * access.item_bytes)
    return link, dataclasses.replace(stage.step, fields=fields)


def _replaced(fields: Fields, path: Sequence[str], value: Any) -> Fields:
    name, *rest = path
    return {**fields, name: _replaced(fields[name], rest, value) if rest else value}
