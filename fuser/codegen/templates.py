"""The table of templates. The rest of the compiler knows a template only by its entry here."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from fuser.codegen import attention, contraction, direct, large_tiles, streaming
from fuser.codegen.body import Body
from fuser.codegen.stage import Stage
from fuser.fusion import candidates, cost
from fuser.fusion.group import Group
from fuser.fusion.large_tiles import persistent_configs, specialised_configs
from fuser.fusion.siblings import Bundle
from fuser.targets import Target
from fuser.targets.config import Config


@dataclass(frozen=True)
class Template:
    """One loop structure: how it is rendered, which configs it offers, and what they cost."""

    # A group's share of each launch.
    render: Callable[[Body, Config], list[Stage]]
    # The configs worth trying for a bundle, which are none if the template cannot compute it.
    candidates: Callable[[Bundle, Target], Iterable[Config]]
    cost: Callable[[Group, Config, Target], cost.Work]
    has_second_launch: Callable[[Config], bool] = lambda _: False
    # Whether a config that was offered at another size is valid for this group too.
    accepts: Callable[[Group, Config], bool] = lambda *_: True
    tensor_cores: bool = False
    gluon: bool = False
    # Whether only the tuner may choose it, as the cost model cannot tell when it wins.
    needs_measuring: bool = False
    # Whether its warps synchronise through code of ours, where a fault would be a race or a hang.
    can_race: bool = False
    # Whether `offered_configs` lists it. If not, the tuner asks for its candidates itself.
    offered: bool = True


def _split_k(config: Config) -> bool:
    return config.split > 1 and not config.counted


# The cost model gives a tie to the earlier entry. It cannot tell how operands are loaded, so tensor
# descriptors come before pointers.
TEMPLATES = {
    "pointwise": Template(streaming.pointwise, candidates.pointwise, cost.streaming),
    "transpose": Template(streaming.transpose, candidates.transpose, cost.transpose),
    "rows": Template(streaming.rows, candidates.rows, cost.streaming),
    "group_norm": Template(
        streaming.group_norm,
        candidates.group_norm,
        cost.group_norm,
        has_second_launch=lambda _: True,
        accepts=candidates.spans_a_group,
    ),
    "normalise": Template(
        streaming.normalise, candidates.normalise, cost.normalise, accepts=candidates.spans_a_group
    ),
    "persistent": Template(
        partial(large_tiles.large_tiles, "persistent"),
        persistent_configs,
        cost.gemm,
        tensor_cores=True,
        needs_measuring=True,
    ),
    "specialised": Template(
        partial(large_tiles.large_tiles, "specialised"),
        specialised_configs,
        partial(cost.gemm, barriers=False),
        tensor_cores=True,
        needs_measuring=True,
        can_race=True,
        offered=False,
        gluon=True,
    ),
    "matmul": Template(
        partial(contraction.gemm, "matmul"),
        candidates.matmul,
        cost.gemm,
        _split_k,
        tensor_cores=True,
    ),
    "conv": Template(
        partial(contraction.gemm, "conv", by_tap=True),
        candidates.conv,
        partial(cost.gemm, by_tap=True),
        _split_k,
        tensor_cores=True,
    ),
    "chain": Template(
        partial(contraction.gemm, "chain"), candidates.chain, cost.gemm, _split_k, tensor_cores=True
    ),
    "matvec": Template(direct.matvec, candidates.matvec, cost.matvec, needs_measuring=True),
    "depthwise": Template(direct.depthwise, candidates.depthwise, cost.depthwise),
    "attention": Template(
        attention.attention, candidates.attention, cost.attention, tensor_cores=True
    ),
}
