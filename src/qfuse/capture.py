"""The paths under which pickles of release 0.1.0 look for the PyTorch front end's classes."""

import sys

from qfuse.frontends.torch import lazy, trees
from qfuse.frontends.torch.lazy import host

sys.modules[f"{__name__}.trees"] = trees
sys.modules[f"{__name__}.stretches"] = lazy
sys.modules[f"{__name__}.stretches.host"] = host
