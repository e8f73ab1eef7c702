"""Holds each pass, the partition, and kernels under random configs, to eager PyTorch."""

import warnings
from dataclasses import fields
from functools import cached_property

import torch

from fuser.errors import FuserError
from fuser.frontends.aten import capture
from fuser.fusion.choices import Choices
from fuser.ir.graph import upstream
from fuser.ir.reference import evaluate_nodes
from fuser.ir.verify import verify_node
from fuser.passes.precision import Precision
from fuser.report.plan import Plan
from fuser.runtime.executable import Executable
from fuser.runtime.gpu import Gpu
from fuser.runtime.schedule import make_schedule
from fuser.targets import TARGETS
from tests.fuzz.configs import random_backend, with_random_configs
from tests.fuzz.partitions import check_partition
from tests.fuzz.recorder import record
from tests.fuzz.stages import plan_in_stages
from tests.running import FLOORS

_TF32_FLOOR = 3e-3
_NOISY_RUNS, _NOISE_MARGIN = 2, 4


class Case:
    """A captured program, with random choices of what to freeze, of TF32 and of fusions.

    Unless it is `exported`, it is captured by the recorder, which is much quicker.
    """

    def __init__(self, program, random, device="cpu", *, exported=True):
        self.program, self.random, self.device = program, random, torch.device(device)
        function, self._tensors = program.instantiate(device)
        self._arguments = [self._tensors[name] for name in program.arguments]
        with warnings.catch_warnings(action="ignore"):
            if exported:
                self.captured = capture(function, tuple(self._arguments), {})
                eager = program.eager()
            else:
                self.captured, eager = record(program, self._tensors)
        unwritten = set(self.captured.weights) - set(self.captured.writes)
        self.frozen = unwritten if random.random() > 0.6 else set()
        self.tf32 = random.random() > 0.85
        self.choices = Choices(*(random.random() > 0.3 for _ in fields(Choices)))
        self._expected = Expected(program, eager, self.tf32)

    def schedule(self, backend):
        """With a random config for each launch."""
        graph, precision = self.captured.graph, Precision(self.tf32, self.tf32)
        schedule = make_schedule(graph, backend.target, precision, self.frozen, self.choices)
        return with_random_configs(schedule, backend, self.random)

    def build(self, target):
        """Really compiles the kernels, which needs no GPU."""
        try:
            Plan(self.schedule(Gpu(self.device, target))).build()
        except FuserError as error:
            assert "does not compile" not in error.cause, f"{error}\n{self.program}"

    def check_plan(self):
        """Checks the import, each pass and the partition, with the reference evaluator alone."""
        graph, weights = self.captured.graph, self.captured.weights
        values = dict(zip(graph.inputs, self._arguments, strict=True))
        values |= {node: weights[node.name] for node in graph.weights}
        self._check_graph("the import", graph, values)
        precision = Precision(self.tf32, self.tf32)
        schedule, stages = plan_in_stages(
            graph, TARGETS["sm90"], precision, self.frozen, self.choices
        )
        for name, rewritten in [*stages, ("the schedule", schedule.graph)]:
            if rewritten.outputs != graph.outputs:
                values |= {
                    w: values[node] for w, node in schedule.derived.items() if node in values
                }
                self._check_graph(name, graph := rewritten, values)
        try:
            check_partition(schedule, values)
        except AssertionError as error:
            what = f"the partition {self.frozen, self.tf32, self.choices}"
            raise AssertionError(f"in {what}, {error}:\n{self.program}") from error

    def _check_graph(self, what, graph, values):
        """Adds the graph's nodes to `values`. Those that an earlier graph had are not redone."""
        new = [node for node in upstream(graph.outputs, values.__contains__) if node not in values]
        for node in new:
            verify_node(node)
        values |= zip(new, evaluate_nodes(new, values), strict=True)
        # A copy of an argument is that argument's own node, but must not pass for the tensor.
        outputs = [values[n] if n.operands else values[n].detach() for n in graph.outputs]
        self._expected.require(what, self._observed(outputs))

    def check(self):
        """Checks the kernels, and on the CPU the plan first. Returns the schedule that ran."""
        if self.device.type == "cpu":
            self.check_plan()
        weights = self.captured.weights
        backend = random_backend(self.device, self.random)
        with backend.building():
            schedule = self.schedule(backend)
            executable = Executable(schedule, backend, weights, self.captured.result_strides)
        configs = [f"{step.config.template} {step.config}" for step in schedule.generated]
        what = f"the kernels {configs, self.frozen, self.tf32, self.choices}"
        self._expected.require(what, self._observed(executable(self._arguments)))
        return schedule

    def _observed(self, outputs):
        """What `Program.eager` gives, with the call's own tensors left as they were."""
        count = len(self.captured.result_strides)
        changed = {
            id((self._arguments if isinstance(key, int) else self.captured.weights)[key]): value
            for key, value in zip(self.captured.writes, outputs[count:], strict=True)
        }
        results = self.captured.rebuild(outputs[:count], self._arguments)
        return [changed.get(id(t), t).cpu() for t in (*results, *self._tensors.values())]


class Expected:
    """The promised error, or what rounding alone can do to a program that magnifies it."""

    def __init__(self, program, eager, tf32):
        self._program, self._eager, self._tf32 = program, eager, tf32
        self._floor = _TF32_FLOOR if tf32 else 0
        self._passed = [None] * len(eager)

    @cached_property
    def _in_float64(self):
        """The true values, and then those of each noisy run."""
        noises = [None, *[torch.Generator().manual_seed(0)] * _NOISY_RUNS]
        with warnings.catch_warnings(action="ignore"):
            return [self._program.in_float64(noise, tf32=self._tf32) for noise in noises]

    def require(self, what, observed):
        names = [*self._program.results, *self._program.leaves]
        for n, (name, actual, eager) in enumerate(zip(names, observed, self._eager, strict=True)):
            if actual is not self._passed[n] and not _is_plainly_right(actual, eager):
                complaint = _complaint(
                    self._floor, actual, eager, *(run[n] for run in self._in_float64)
                )
                assert not complaint, f"in {what}, {name} {complaint}:\n{self._program}"
        self._passed = observed


def _is_plainly_right(actual, eager):
    """Within half the floor of eager, it keeps the promise whatever the true values are."""
    if (actual.shape, actual.dtype) != (eager.shape, eager.dtype):
        return False
    if torch.equal(actual, eager):
        return True
    if not eager.is_floating_point():
        return False
    wide = eager.double()
    allowed = FLOORS[eager.dtype] / 2 * torch.linalg.vector_norm(wide).item()
    return torch.dist(actual.double(), wide).item() <= allowed < torch.inf


def _complaint(least_floor, actual, eager, truth, *noisy):
    if (actual.shape, actual.dtype) != (eager.shape, eager.dtype):
        return f"is {actual.dtype}{list(actual.shape)}, not {eager.dtype}{list(eager.shape)}"
    if not eager.is_floating_point():
        return (
            None if torch.equal(actual, eager) else f"differs at {(actual != eager).sum()} places"
        )
    # Where rounding decides between inf and NaN, as in 0 * inf, either is right.
    settled = torch.stack([_specials(x) == _specials(truth) for x in (eager, *noisy)]).all(0)
    if ((_specials(actual) != _specials(truth)) & settled).any():
        return "has NaN or inf in other places"

    def distance(value):
        return (value.double() - truth)[settled & truth.isfinite()].norm()

    floor = max(least_floor, FLOORS[eager.dtype]) * distance(torch.zeros(()))
    allowed = max(2 * distance(eager), floor, _NOISE_MARGIN * max(map(distance, noisy)))
    error = distance(actual)
    return None if error <= allowed else f"is off by {error:.2g}, with {allowed:.2g} allowed"


def _specials(value):
    return value.isnan() + 2 * value.isposinf() + 3 * value.isneginf()
