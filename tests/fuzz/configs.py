"""Random targets, and random configs among those that the tuner could choose."""

from dataclasses import replace

from fuser.codegen.configs import estimate_us, ranked_configs
from fuser.errors import FuserError
from fuser.runtime.gpu import Gpu
from fuser.runtime.interpreter import Interpreter
from fuser.runtime.schedule import Generated
from fuser.targets import INTERPRETER, TARGETS, target_of
from fuser.targets.spaces import NVIDIA

# Under tiles so small, small tensors too take several of them.
_SMALL_TILES = replace(
    TARGETS["sm90"],
    space=replace(
        NVIDIA,
        tensor_tiles=((16, 16, 16, 1), (16, 32, 32, 1), (32, 16, 16, 1), (16, 48, 16, 1)),
        fp32_tiles=((16, 16, 16, 1), (32, 16, 32, 1)),
        attention_tiles=((16, 16, 0, 1), (32, 16, 0, 1), (16, 32, 0, 1)),
        streaming_tiles=((8, 1), (32, 1), (128, 1), (256, 1)),
    ),
)
_TARGETS = (_SMALL_TILES, _SMALL_TILES, TARGETS["sm90"], TARGETS["gfx942"])
_LONGEST_INTERPRETED_US = 30_000


def random_backend(device, random):
    if device.type == "cpu":
        return Interpreter(device, random.choice(_TARGETS))
    return Gpu(device, target_of(device))


def with_random_configs(schedule, backend, random):
    steps = {step.signature: step for step in schedule.generated}
    return schedule.configured({key: _config(s, backend, random) for key, s in steps.items()})


def _config(step, backend, random):
    """Each form of kernel is as likely as another, however many configs it has."""
    forms = {}
    for config in ranked_configs(step.bundle, backend.target):
        if isinstance(backend, Gpu) or _is_quick_to_interpret(step, config):
            form = config.template, config.split > 1, config.counted
            forms.setdefault(form, []).append(config)
    if not forms:
        return ranked_configs(step.bundle, INTERPRETER)[0]
    # Faults hide where tiles meet, so of two configs the one with the smaller tile is taken.
    pair = random.choices(random.choice(list(forms.values())), k=2)
    config = min(pair, key=lambda config: config.block_m * config.block_n)
    return config if _fits(step, config, backend) else step.config


def _is_quick_to_interpret(step, config):
    plain = replace(config, stages=1, warps=1)
    return estimate_us(step.bundle, plain, INTERPRETER) < _LONGEST_INTERPRETED_US


def _fits(step, config, backend):
    """A config may turn out too large for the card, and the tuner then drops it."""
    if backend.device.type == "cpu":
        return True
    try:
        for kernel in Generated.of(step.bundle, config, backend.target).kernels:
            backend.launch(kernel, ())
    except FuserError as error:
        if "does not compile" in error.cause:
            raise
        return False
    return True
