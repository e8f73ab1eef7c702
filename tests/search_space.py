"""Problems large enough for every tile, and a few configs that stand for all that are offered."""

from dataclasses import asdict
from typing import NamedTuple

import torch
import torch.nn.functional as F

from fuser.codegen.configs import ranked_configs
from fuser.runtime.schedule import Generated


class Problem(NamedTuple):
    function: object
    shapes: list

    def inputs(self, device):
        return [torch.randn(shape, dtype=torch.float16, device=device) for shape in self.shapes]


def conv_norm(x, w):
    return F.group_norm(F.conv2d(x, w, padding=1), 8)


PROBLEMS = {
    "matmul": Problem(F.linear, [(500, 1200), (320, 1200), (320,)]),
    "matvec": Problem(F.linear, [(2, 1200), (320, 1200)]),
    "conv_norm": Problem(conv_norm, [(2, 64, 16, 16), (320, 64, 3, 3)]),
    "depthwise": Problem(lambda x, w: F.conv2d(x, w, groups=96), [(2, 96, 30, 30), (96, 1, 3, 3)]),
    "attention": Problem(F.scaled_dot_product_attention, [(1, 2, 500, 80)] * 3),
    "statistics": Problem(lambda x: x.var(1), [(2, 5000, 96)]),
}


def covering_steps(schedule):
    """Between them, they give each field of each template's configs every value that it takes."""
    steps, seen = [], set()
    for step in schedule.generated:
        unused = {
            config: {(config.template, *field) for field in asdict(config).items()}
            for config in ranked_configs(step.bundle, schedule.target)
        }
        while not all(fields <= seen for fields in unused.values()):
            config = max(unused, key=lambda config: len(unused[config] - seen))
            seen |= unused.pop(config)
            steps.append(Generated.of(step.bundle, config, schedule.target))
    return steps
