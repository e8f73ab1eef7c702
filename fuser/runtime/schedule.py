"""A schedule: the launches of one call, in order, and where each value lives."""

from collections.abc import Callable, Hashable, Mapping, Set
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from fuser.codegen.configs import untuned_config
from fuser.codegen.kernels import Kernel, Rendering, bundle_signature, render
from fuser.collector import collector_paused
from fuser.fusion.chains import join_chains
from fuser.fusion.choices import USUAL, Choices
from fuser.fusion.concatenations import write_in_place
from fuser.fusion.grouping import form_groups
from fuser.fusion.narrowing import narrow_activations
from fuser.fusion.partition import Partition
from fuser.fusion.siblings import Bundle, bundle_siblings
from fuser.ir.graph import Graph
from fuser.ir.matching import Element
from fuser.ir.nodes import Constant, Node, Opaque, Weight
from fuser.ir.verify import verify
from fuser.passes import optimise
from fuser.passes.carried import carry_row_statistics
from fuser.passes.common import merge_common
from fuser.passes.erf import shorten_erf
from fuser.passes.fma import form_fmas
from fuser.passes.freeze import freeze_weights
from fuser.passes.layout import Layout
from fuser.passes.partials import take_partial_moments
from fuser.passes.precision import Precision
from fuser.runtime.arena import Arena, Lifetime, plan_arena
from fuser.runtime.libraries.splitting import split
from fuser.targets import Target
from fuser.targets.config import Config


@dataclass(frozen=True, eq=False)
class Generated:
    """Sibling groups, and the kernels or library calls that compute them under `config`."""

    bundle: Bundle
    config: Config
    rendering: Rendering

    @classmethod
    def of(cls, bundle: Bundle, config: Config, target: Target) -> "Generated":
        return cls(bundle, config, (split if config.library else render)(bundle, config, target))

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return self.rendering.kernels

    @cached_property
    def signature(self) -> Hashable:
        return bundle_signature(self.bundle)


@dataclass(frozen=True, eq=False)
class Fallback:
    """A call into PyTorch: a bundle of one group, whose outputs are that call's results."""

    bundle: Bundle
    node: Opaque


Step = Generated | Fallback


@dataclass(frozen=True, eq=False)
class Schedule:
    """A graph as an ordered list of steps for one target."""

    graph: Graph
    target: Target
    steps: tuple[Step, ...]
    layout: Layout
    # Where PyTorch finds each result, and each operand of a fallback.
    held: Mapping[Node, Element]
    # The weights that freezing computes, each with its expression in the model's own.
    derived: Mapping[Weight, Node]
    precision: Precision
    choices: Choices
    # Whether each launch may start before the last has ended. Only the tuner sets this.
    overlapped: bool = False
    # Whether the tuner was cut short, so that a later compile may find a faster schedule.
    provisional: bool = False

    @property
    def generated(self) -> list[Generated]:
        return [step for step in self.steps if isinstance(step, Generated)]

    @property
    def distinct(self) -> dict[Hashable, Generated]:
        """One step for each signature, in the order in which the signatures first come."""
        return {step.signature: step for step in self.generated}

    @property
    def kernels(self) -> list[Kernel]:
        """Each distinct kernel, once."""
        return list({k.key: k for step in self.generated for k in step.kernels}.values())

    @cached_property
    def arena(self) -> Arena:
        """It holds the inputs, every group's outputs, and as `(group, "scratch")` its scratch."""
        lives: dict[Hashable, Lifetime] = {n: Lifetime(n.nbytes, -1, -1) for n in self.graph.inputs}

        def use(node: Node, time: int) -> None:
            if not isinstance(node, Weight | Constant):
                whole = self.layout.aliases[node].whole if node in self.layout.aliases else node
                first = lives[whole].first if whole in lives else time
                lives[whole] = Lifetime(whole.nbytes, first, time)

        for time, step in enumerate(self.steps):
            for group in step.bundle:
                for node in group.tensors:
                    use(node, time)
            if isinstance(step, Generated):
                for group, count in zip(step.bundle, step.rendering.scratch, strict=True):
                    lives[group, "scratch"] = Lifetime(4 * count, time, time)
        for node in filter(self.held.__contains__, self.graph.outputs):
            use(self.held[node].node, len(self.steps))
        return plan_arena({key: life for key, life in lives.items() if life.nbytes})

    def configured(self, configs: Mapping[Hashable, Config]) -> "Schedule":
        """The same schedule, with the config that `configs` gives for each signature in it."""
        changed: dict[Hashable, Generated] = {}
        for step in self.generated:
            config = configs.get(step.signature, step.config)
            if config != step.config and step.signature not in changed:
                changed[step.signature] = Generated.of(step.bundle, config, self.target)
        return self.with_steps(changed)

    def with_steps(self, like: Mapping[Hashable, Generated]) -> "Schedule":
        """The same schedule, with the kernels that `like` has for each signature in it."""
        steps = (
            replace(like[step.signature], bundle=step.bundle)
            if isinstance(step, Generated) and step.signature in like
            else step
            for step in self.steps
        )
        return replace(self, steps=tuple(steps))


@collector_paused()
def make_schedule(
    graph: Graph,
    target: Target,
    precision: Precision,
    frozen: Set[str],
    choices: Choices = USUAL,
    choose: Callable[[Bundle, Target], Config] = untuned_config,
) -> Schedule:
    """Runs the passes, fuses, and asks `choose` for the config of each distinct step, in order."""
    verify(graph)
    with torch.device("cpu"):  # constants are folded here, whatever the caller's default device
        graph = optimise(graph, precision, frozen)
    graph = narrow_activations(graph, precision, frozen)
    graph = take_partial_moments(graph)
    graph = merge_common(carry_row_statistics(graph) if choices.carried_norms else graph)
    graph, derived = freeze_weights(graph, frozen) if frozen else (graph, {})
    graph = form_fmas(shorten_erf(graph))
    partition = Partition(graph, Layout(graph), choices)
    groups = form_groups(partition)
    held = {element.node for element in partition.held.values()}
    bundles = bundle_siblings(join_chains(groups, held, choices))
    bundles = write_in_place(bundles, partition.layout, held)
    first: dict[Hashable, Generated] = {}

    def step(bundle: Bundle) -> Step:
        if isinstance(anchor := bundle[0].anchor, Opaque):
            return Fallback(bundle, anchor)
        signature = bundle_signature(bundle)
        if signature not in first:
            first[signature] = Generated.of(bundle, choose(bundle, target), target)
        return replace(first[signature], bundle=bundle)

    steps = tuple(map(step, bundles))
    graph = Graph(graph.inputs, graph.outputs)  # drops its edges, which are most of its memory
    return Schedule(
        graph, target, steps, partition.layout, partition.held, derived, precision, choices
    )
