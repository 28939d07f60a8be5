"""TorchScript, scripted or traced, as an ordinary module.

PyTorch's own converter loses module names and dynamic sizes, and unrolls every loop. So the
script is interpreted here, on whatever tensors it is given, and export traces that.
"""

from qfuse.frontends.torch.script.interpreter import ScriptedModule

__all__ = ["ScriptedModule"]
