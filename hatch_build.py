"""Asks for the Triton that belongs with the PyTorch which is already installed."""

import site
from importlib.metadata import distributions
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class Dependencies(MetadataHookInterface):
    """ROCm's PyTorch brings `triton-rocm`, whose files pip would overwrite with `triton`'s.

    No marker can say so, and the CPU's PyTorch brings no Triton, so it cannot be left out either.
    """

    def update(self, metadata: dict[str, Any]) -> None:
        # An isolated build takes these folders off `sys.path`.
        rocm = any(distributions(name="triton-rocm", path=site.getsitepackages()))
        triton = ("triton-rocm" if rocm else "triton") + self.config["triton"]
        metadata["dependencies"] = [*self.config["dependencies"], triton]
