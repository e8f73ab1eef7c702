"""Each GPU's limits and search spaces, as data."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fuser.errors import FuserError
from fuser.targets import spaces
from fuser.targets.costs import Costs, fitted_costs
from fuser.targets.spaces import SearchSpace


@dataclass(frozen=True)
class Target:
    """A GPU architecture, with rough rates for a typical card, which only rank configs."""

    name: str
    # Triton's name for the backend and for the architecture.
    backend: str
    architecture: int | str
    space: SearchSpace
    warp_size: int
    shared_bytes: int
    processors: int
    half_tflops: float
    fp32_tflops: float
    memory_gbps: float
    # The `input_precision` with which a dot gives TF32's accuracy.
    tf32: str = "tf32"
    # The fewest rows for which the fastest matrix instruction is used.
    matrix_rows: int = 16
    costs: Costs = field(default_factory=Costs)

    @property
    def can_overlap(self) -> bool:
        """Whether a launch can start before the last has ended: programmatic dependent launch."""
        return isinstance(self.architecture, int) and self.architecture >= 90

    @property
    def fp8(self) -> torch.dtype | None:
        """The e4m3 type that its tensor cores multiply, if there is one."""
        if isinstance(self.architecture, int):
            return torch.float8_e4m3fn if self.architecture >= 89 else None
        if self.architecture.startswith(("gfx90a", "gfx11")):
            return None
        return torch.float8_e4m3fnuz if self.architecture == "gfx942" else torch.float8_e4m3fn

    @property
    def is_gpu(self) -> bool:
        return self.backend != "interpreter"


TARGETS = {
    target.name: target
    for target in (
        Target("sm80", "cuda", 80, spaces.NVIDIA, 32, 163 << 10, 108, 312, 19, 1900),
        Target("sm89", "cuda", 89, spaces.NVIDIA, 32, 99 << 10, 128, 165, 80, 900),
        Target(
            "sm90", "cuda", 90, spaces.NVIDIA, 32, 227 << 10, 132, 800, 60, 3000, matrix_rows=64
        ),
        Target(
            "sm100", "cuda", 100, spaces.NVIDIA, 32, 227 << 10, 148, 1800, 75, 7000, matrix_rows=64
        ),
        Target("gfx942", "hip", "gfx942", spaces.CDNA3, 64, 64 << 10, 304, 1000, 130, 4500),
        Target(
            "gfx950", "hip", "gfx950", spaces.CDNA4, 64, 160 << 10, 256, 2000, 140, 7000, "bf16x3"
        ),
    )
}
TARGETS |= {name: replace(TARGETS[name], costs=costs) for name, costs in fitted_costs().items()}

_RADEON = Target("gfx1100", "hip", "gfx1100", spaces.RDNA, 32, 64 << 10, 48, 120, 60, 900, "bf16x3")
# AMD's cards that have matrix instructions, by how their architectures' names start.
_AMD_FAMILIES = {
    "gfx90a": Target(
        "gfx90a", "hip", "gfx90a", spaces.CDNA3, 64, 64 << 10, 104, 180, 45, 1600, "bf16x3"
    ),
    "gfx942": TARGETS["gfx942"],
    "gfx950": TARGETS["gfx950"],
    **dict.fromkeys(("gfx110", "gfx115", "gfx120"), _RADEON),
}

INTERPRETER = Target(
    "interpreter", "interpreter", "", spaces.INTERPRETER, 1 << 20, 1 << 40, 1, 0.03, 0.03, 0.3,
    costs=Costs(launch_us=1000, latency_us=1000),
)  # fmt: skip


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise FuserError(
            f"there is no target {name!r}", remedy=f"Choose from {', '.join(TARGETS)}."
        )
    return TARGETS[name]


def target_of(device: torch.device) -> Target:
    """The nearest listed target, with the card's own architecture and limits."""
    if device.type == "cpu":
        return INTERPRETER
    if device.type != "cuda":
        raise FuserError(
            f"fuser cannot run on the {device.type} device",
            remedy="Move the model and its arguments to a GPU or the CPU. "
            "`fuser.explain` plans a model without running it.",
        )
    card = torch.cuda.get_device_properties(device)
    known = _amd_target(card) if torch.version.hip else _nvidia_target(card)
    return replace(known, processors=card.multi_processor_count)


def _amd_target(card: Any) -> Target:
    """ROCm's PyTorch calls its cards `cuda` too. Their names read as gfx942:sramecc+:xnack-."""
    architecture = card.gcnArchName.partition(":")[0]
    for family, known in _AMD_FAMILIES.items():
        if architecture.startswith(family):
            return replace(known, name=architecture, architecture=architecture)
    raise FuserError(
        f"{card.name} is {architecture}, and fuser has no kernels for it",
        remedy="Use an Instinct MI200, MI300 or MI350, or a Radeon of RDNA 3 or 4.",
    )


def _nvidia_target(card: Any) -> Target:
    architecture = card.major * 10 + card.minor
    if architecture < 80:
        raise FuserError(
            f"{card.name} is sm{architecture}, and Triton's tensor-core kernels need sm80 or later",
            remedy="Use an Ampere or newer GPU.",
        )
    # Cards that are not listed, such as sm86 and sm120, have sm89's kind of tensor core.
    known = TARGETS.get(f"sm{architecture}", TARGETS["sm100" if card.major == 10 else "sm89"])
    return replace(
        known,
        name=f"sm{architecture}",
        architecture=architecture,
        shared_bytes=card.shared_memory_per_block_optin,
    )
