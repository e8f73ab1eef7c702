"""What becomes of a build's tuned configs, on its own GPU and on others."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import fuser
from fuser.codegen.configs import ranked_configs
from fuser.frontends.saved.build import Build
from fuser.fusion.choices import Choices
from fuser.ir.scalar import FP8
from fuser.runtime.interpreter import Interpreter
from fuser.serialise.loaded import Loaded
from fuser.serialise.tuning import tuning_of
from fuser.specialise.options import Options
from fuser.targets import TARGETS
from fuser.targets.config import Config
from tests.saved.editing import edited

OPTIONS = Options("quick", freeze=False, precision=None)
LIBRARY = Config("cublas", 0, 0, warps=0, library=True)


def card(target="sm90"):
    return Interpreter(torch.device("cpu"), TARGETS[target])


def as_loaded(path, backend, options=OPTIONS):
    source = Loaded(Build.read(path), options)
    return source.tuned_schedule(source.capture(None), backend)


def counted(step):
    return next(c for c in ranked_configs(step.bundle, TARGETS["sm90"]) if c.counted)


@pytest.fixture
def tuned(path, monkeypatch):
    """Saves a matmul as an H100's tuner might have left it, and gives that schedule."""
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "H100")

    def save(choose=counted, provisional=False):
        a, b = torch.empty(256, 8192).half(), torch.empty(8192, 256).half()
        fuser.compile(torch.mm, (a, b)).save(path)
        source, choices = Loaded(build := Build.read(path), OPTIONS), Choices(chains=True)
        schedule = OPTIONS.schedule(source, source.capture(None), card().target, choices)
        (step,) = schedule.generated
        schedule = replace(schedule.configured({step.signature: choose(step)}), overlapped=True)
        tuning = tuning_of(replace(schedule, provisional=provisional), card())
        build.write(path, [build.manifest.plans[0].model_copy(update={"tuning": tuning})])
        return schedule

    return save


def test_tuning_that_stopped_early_goes_on_unless_tuning_is_off(tuned, path, caplog):
    saved = tuned(provisional=True)
    assert as_loaded(path, card()) is None and "its tuning stopped early" in caplog.text
    kept = as_loaded(path, card(), replace(OPTIONS, tune="off"))
    assert kept.provisional and kept.steps[0].config == saved.steps[0].config


@pytest.mark.parametrize("choose", [counted, lambda _: LIBRARY])
def test_the_same_gpu_gets_what_was_measured(choose, tuned, path):
    saved = tuned(choose)
    loaded = as_loaded(path, card())
    assert (loaded.choices, loaded.overlapped) == (saved.choices, True)
    assert fuser.Plan(loaded).to_dict() == fuser.Plan(saved).to_dict()
    assert loaded.kernels == saved.kernels
    without = as_loaded(path, card(), replace(OPTIONS, libraries=False))
    assert (without is None) == saved.generated[0].config.library


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("torch.cuda.get_device_name", lambda _: "H200"),
        ("triton.__version__", "0.1"),
        ("fuser.codegen.kernels._as_text", str.upper),
    ],
)
def test_another_gpu_triton_or_template_rebuilds(name, other, tuned, path, monkeypatch, caplog):
    tuned()
    monkeypatch.setattr(name, other)
    assert as_loaded(path, card()) is None
    assert f"rebuilding {path}" in caplog.text


@pytest.mark.parametrize(
    "fields",
    [
        {"template": "rows"},
        {"template": "matmul\nimport marker"},
        {"block_m": "16\nimport marker"},
        {"block_m": 0},
        {"split": -2},
        {"stages": 1 << 40},
        {"counted": 1},
        {"varying": ["row\nimport marker"]},
        {"lifted": [[0, -1, 1]]},
        {"library": True},
    ],
    ids=str,
)
def test_a_forged_config_is_never_used(fields, tuned, path, monkeypatch):
    monkeypatch.setattr("fuser.serialise.tuning._fingerprint", lambda _: "a forger can work it out")
    tuned()
    assert as_loaded(path, card())
    with edited(path, path) as (manifest, _):
        manifest["plans"][0]["tuning"]["configs"][0].update(fields)
    assert as_loaded(path, card()) is None


def test_fp8_takes_the_type_that_the_target_has(path):
    model = nn.Sequential(nn.LayerNorm(1024), nn.Linear(1024, 1024)).half()
    fuser.compile(model, (torch.ones(4096, 1024).half(),), freeze=True, precision="fp8").save(path)
    for target in map(TARGETS.get, ("sm80", "sm90", "gfx942")):
        graph = fuser.explain(path, target=target.name).schedule.graph
        assert {node.dtype for node in graph} & FP8 == {target.fp8} - {None}


@pytest.mark.gpu
def test_loading_on_the_same_gpu_tunes_nothing(reloaded, tmp_path, monkeypatch):
    model = nn.Sequential(nn.Linear(1024, 2048), nn.GELU(), nn.Linear(2048, 512)).cuda().half()
    fast, x = fuser.compile(model), torch.randn(512, 1024).cuda().half()
    expected, loaded = fast(x), reloaded(fast)
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path / "empty"))
    monkeypatch.delattr("fuser.tuning.tuner.Tuner.tuned")
    assert torch.equal(loaded(x), expected)
    assert loaded.plan.to_dict() == fast.plan.to_dict()
