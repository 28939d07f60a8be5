"""Models that another tool quantized, as graphs in quantize/dequantize form.

Each importer replays its model in float, with `Grid.snap` wherever the model rounds, and with
weights that are their codes times their scales. Capture traces that like any other model.
"""

from qfuse.frontends.torch.quantized.grids import Grid
from qfuse.frontends.torch.quantized.importing import as_importable, capture_quantized

__all__ = ["Grid", "as_importable", "capture_quantized"]
