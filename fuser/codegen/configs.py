"""Chooses among the configs that the templates offer for a bundle, by the cost model."""

from collections.abc import Iterable, Iterator

from fuser.codegen.templates import TEMPLATES
from fuser.fusion.candidates import may_spill
from fuser.fusion.cost import total_us
from fuser.fusion.siblings import Bundle
from fuser.ir.nodes import Contract
from fuser.targets import Target
from fuser.targets.config import Config

# The model is rough and a launch is certain, so a second launch must promise this much.
_WORTH_A_LAUNCH = 0.75


def offered_configs(bundle: Bundle, target: Target) -> Iterator[Config]:
    for template in TEMPLATES.values():
        if template.offered:
            yield from template.candidates(bundle, target)


def ranked_configs(bundle: Bundle, target: Target) -> list[Config]:
    """The offered configs, fastest first."""
    return _ranked(offered_configs(bundle, target), bundle, target)


def untuned_config(bundle: Bundle, target: Target) -> Config:
    """The config to use without measuring."""
    safe = [config for config in offered_configs(bundle, target) if not needs_measuring(config)]
    roomy = [config for config in safe if not may_spill(bundle, config, target)]
    ranked = _ranked(roomy or safe, bundle, target)
    single = next((config for config in ranked if not has_second_launch(config)), ranked[0])
    best, plain = (estimate_us(bundle, config, target) for config in (ranked[0], single))
    return ranked[0] if best < _WORTH_A_LAUNCH * plain else single


def estimate_us(bundle: Bundle, config: Config, target: Target) -> float:
    """The cost model's time for a generated config's launches."""
    works = [TEMPLATES[config.template].cost(group, config, target) for group in bundle]
    return total_us(bundle, works, config, target, second_launch=has_second_launch(config))


def can_race(config: Config) -> bool:
    """Whether its programs or warps signal to each other in code of ours."""
    return not config.library and (config.counted or TEMPLATES[config.template].can_race)


def needs_measuring(config: Config) -> bool:
    """Whether only the tuner may choose it, once it has verified and timed it."""
    return config.library or can_race(config) or TEMPLATES[config.template].needs_measuring


def has_second_launch(config: Config) -> bool:
    return TEMPLATES[config.template].has_second_launch(config)


def is_like_any(config: Config, offered: Iterable[Config], bundle: Bundle) -> bool:
    """Whether a config that may come from another size can compute the bundle, as those can."""
    first = bundle[0]
    is_chain = bool(first.inner) and isinstance(first.anchor, Contract)
    height, width = first.block or (1, 2 if is_chain else 1)

    def form(each: Config) -> object:
        """With the sides of the tile that a reduction in the epilogue, or a chain, must span."""
        return each.template, each.library, height > 1 and each.block_m, width > 1 and each.block_n

    if form(config) not in map(form, offered):
        return False
    return config.library or TEMPLATES[config.template].accepts(first, config)


def _ranked(configs: Iterable[Config], bundle: Bundle, target: Target) -> list[Config]:
    return sorted(dict.fromkeys(configs), key=lambda config: estimate_us(bundle, config, target))
