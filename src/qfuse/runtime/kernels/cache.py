"""The key-value cache, and attention that reads it in place."""

from qfuse.ir import Dim
from qfuse.ir.sizes import count
from qfuse.ops.cache import BLOCK, value_pitch
from qfuse.ops.registry import require
from qfuse.runtime.planning.planner import Planner, plans, reals, single, written
from qfuse.runtime.planning.steps import Fields
from qfuse.runtime.planning.views import View, row_major


def _heads(p: Planner, name: str, x: View) -> Fields:
    """The fields of an operand of shape [batch, head, token, size]."""
    x = x if x.strides[3] == 1 else p.dense(x)
    return {name: reals(x, x.strides[2]), f"{name}_strides": list(x.strides[:2])}


def _blocks(p: Planner, view: View, heads: Dim, key_size: Dim, value_size: Dim) -> Fields:
    return {
        "data": view,
        "batch_stride": view.strides[0],
        "block_stride": view.strides[1],
        "heads": heads,
        "key_size": key_size,
        "value_size": value_size,
        "value_pitch": value_pitch(value_size),
        "compact": p.attrs["compact"],
    }


def _rotary(p: Planner, x: View, cosines: View | None, sines: View | None) -> Fields | None:
    if cosines is None or sines is None:
        return None
    size = cosines.shape[-1]
    angles = p.dense(cosines).expand((x.shape[0], 1, x.shape[2], size))
    strides = {"batch_stride": angles.strides[0], "pitch": angles.strides[2]}
    return {"cosines": angles, "sines": p.dense(sines), "size": size, **strides}


@plans("cache", takes_empty=True)
def cache(p: Planner, key: View, value: View, past: View | None, *angles: View | None) -> View:
    batch, heads, tokens, key_size = key.shape
    if past is None:
        y = p.output()
    else:
        require(p.node["past"] in p.in_place and past.is_dense(row_major(3)), "it needs a cache")
        strides = past.strides[0], BLOCK * past.shape[2], 1
        y = past.restride(p.shapes[0], strides, BLOCK * p.attrs["offset"])
    fields = {
        **_heads(p, "key", key),
        **_heads(p, "value", value),
        "rotary": _rotary(p, key, *angles),
        "blocks": _blocks(p, y, heads, key_size, value.shape[3]),
        "batch": batch,
        "start": p.attrs["length"] - tokens,
        "tokens": tokens,
    }
    p.emit("cache", fields)
    return y


@plans("cached_attention", takes_empty=True)
def cached_attention(
    p: Planner, query: View, cache: View, mask: View | None, *angles: View | None
) -> View:
    batch, heads, queries, key_size = query.shape
    shared, keys, value_size = (p.attrs[name] for name in ("heads", "keys", "value_size"))
    if mask is not None:
        mask = mask.expand((*mask.shape[:-1], keys))
        mask = (mask if mask.strides[-1] == 1 else p.dense(mask)).expand((*query.shape[:3], keys))
    y = p.output((0, 2, 1, 3))  # Models go on to join the heads of each token.
    fields = {
        **_heads(p, "query", query),
        "y": written(y, y.strides[2]),
        "y_strides": list(y.strides[:2]),
        "mask": mask,
        "mask_strides": mask and list(mask.strides[:3]),
        "rotary": _rotary(p, query, *angles),
        "blocks": _blocks(p, cache, shared, key_size, value_size),
        "batch": batch,
        "group": heads // shared,
        "queries": queries,
        "keys": keys,
        "causal": p.attrs["causal"],
        "scale": single(p.attrs["scale"]),
    }
    p.emit("cached_attention", fields, macs=count(query.shape[:3]) * keys * (key_size + value_size))
    return y
