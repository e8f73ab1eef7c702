"""A saved build in memory."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from fuser.collector import collector_paused
from fuser.errors import FuserError
from fuser.frontends.capture import Capture
from fuser.frontends.saved import schema
from fuser.frontends.saved.calls import Signature
from fuser.frontends.saved.container import (
    as_block,
    read_blocks,
    refusing_damage,
    require,
    write_blocks,
)
from fuser.frontends.saved.reader import Reader
from fuser.frontends.saved.tensor_ops import tensor_op
from fuser.frontends.saved.tensors import require_sound, view_of
from fuser.frontends.saved.values import CPU, builder, dtype_named

_MOST_LISTED = 12


class Build:
    """`blocks` are all but the manifest's, which is the file's last. `path` is for messages."""

    def __init__(self, path: Path, manifest: schema.Manifest, blocks: Sequence[Tensor]) -> None:
        self.path, self.manifest, self._blocks = path, manifest, list(blocks)
        self.device = CPU
        self._ops = [tensor_op(name, path) for name in manifest.ops]
        with refusing_damage(path):
            stored = manifest.tensors
            named = [(each.name, n) for n, each in enumerate(stored) if each.name is not None]
            self._weights = dict(named)
            require(len(self._weights) == len(named), "two weights have one name")
            changing = {stored[self._weights[name]].block for name in manifest.state}
            self.unchanging = {name for name, n in named if stored[n].block not in changing}
            self._tensors = [view_of(each, self._blocks) for each in manifest.tensors]
            for each in (each for plan in manifest.plans for each in plan.inputs):
                require_sound(each.shape, each.strides)
                dtype_named(each.dtype)
            self.signatures = [
                Signature.of(manifest.parameters, plan.args, plan.kwargs, plan.inputs)
                for plan in manifest.plans
            ]

    @classmethod
    def read(cls, path: Path) -> Self:
        blocks = read_blocks(path)
        with refusing_damage(path):
            return cls(path, schema.Manifest.model_validate_json(_text(blocks.pop())), blocks)

    def write(self, path: Path, plans: Sequence[schema.Plan]) -> None:
        """With these in place of its own plans, and its state as it now is."""
        manifest = as_block(self.manifest.model_copy(update={"plans": tuple(plans)}))
        schema.Manifest.model_validate_json(_text(manifest))
        write_blocks(path, [*self._blocks, manifest])

    def __reduce__(self) -> tuple[Any, ...]:
        return Build, (self.path, self.manifest, [block.cpu() for block in self._blocks])

    @property
    def state(self) -> dict[str, Tensor]:
        """The weights that calls change."""
        return {name: self._tensors[self._weights[name]] for name in self.manifest.state}

    def move_to(self, device: torch.device) -> None:
        """The weights only: constants are read on the CPU, while planning."""
        blocks = self._blocks.copy()
        for number in {self.manifest.tensors[n].block for n in self._weights.values()}:
            blocks[number] = blocks[number].to(device)
        self._tensors = [view_of(each, blocks) for each in self.manifest.tensors]
        self._blocks, self.device = blocks, device

    def call(self, number: int, tensors: Sequence[Tensor]) -> tuple[tuple, dict[str, Any]]:
        """The call that a plan was saved for, around these tensors."""
        plan = self.manifest.plans[number]

        def built(value: schema.Value) -> Any:
            return builder(value, len(tensors), self.device)(tensors)

        with refusing_damage(self.path):
            return tuple(map(built, plan.args)), {k: built(v) for k, v in plan.kwargs.items()}

    @collector_paused()
    def capture(self, number: int, call: Signature) -> Capture:
        """A graph is read only when it is called for, as a build may have hundreds."""
        plan, saved = self.manifest.plans[number], list(self.signatures[number].tensors)
        # Its checksums held, so the likeliest cause is an op or a type of a later release.
        releases = " and ".join(map(" ".join, self.manifest.releases.items()))
        remedy = f"It was saved with {releases}. Upgrade to those, or else save it again."
        with refusing_damage(self.path, remedy):
            entry = schema.Computation.model_validate_json(_text(self._blocks[plan.computation]))
            changed = {key for key in entry.writes if isinstance(key, str)}
            require(changed.issubset(self.manifest.state), "a plan changes what is not its state")
            reader = Reader(entry, self.manifest.tensors, self._tensors, self._ops, self.device)
            return reader.capture(plan.inputs, [saved.index(path) for path in call.tensors])

    def refusal(self, call: str) -> FuserError:
        lines = [*dict.fromkeys(f"  {signature}" for signature in self.signatures)]
        if len(lines) > _MOST_LISTED:
            lines[_MOST_LISTED:] = [f"  and {len(lines) - _MOST_LISTED} more"]
        return FuserError(
            "\n".join([f"it has no plan for {call}. It was saved for:", *lines]),
            place=str(self.path),
            remedy="Call the compiled model with such arguments too, and save it again.",
        )


def _text(block: Tensor) -> bytes:
    return block.numpy(force=True).tobytes()
