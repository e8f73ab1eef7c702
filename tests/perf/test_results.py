import math
from dataclasses import replace

import pytest
import torch

from perf import results
from perf.accuracy import relative_error
from perf.tables import show
from tests.perf.synthetic import BLANK, measured, recorded


@pytest.mark.parametrize(
    ("ours", "eager", "rival", "verdicts"),
    [
        (4.9e-3, 1e-4, 1e-4, [True, True]),
        (5.1e-3, 1e-4, 1e-4, [False, True]),
        (7.9e-3, 4e-3, 1e-4, [True, True]),
        (7.9e-3, 1e-4, 4e-3, [True, True]),
        (8.1e-3, 1e-4, 4e-3, [False, True]),
        (0.1, 1e-4, 0.2, [False, False]),  # a wrong peer excuses nothing
        (math.inf, math.inf, math.inf, [False, False]),
    ],
)
def test_an_answer_is_held_to_the_floor_or_twice_a_peers_error(
    tmp_path, ours, eager, rival, verdicts
):
    pair = measured("fuser", ours, eager), measured("torch_compile", rival, eager)
    assert [each.right for each in recorded(tmp_path / "r.json", *pair)] == verdicts


def test_a_nan_or_another_shape_is_infinitely_wrong():
    expected = torch.tensor([3.0, 4.0])
    assert relative_error(torch.tensor([3.0, 5.0]), expected) == pytest.approx(0.2)
    assert relative_error(torch.tensor([3.0, math.nan]), expected) == math.inf
    assert relative_error(expected[None], expected) == math.inf


def test_a_new_measurement_replaces_only_its_like(tmp_path):
    elsewhere = measured("fuser", ms=3.0, hardware={"gpu": "B"})
    held = recorded(tmp_path / "r.json", measured("fuser"), elsewhere, measured("fuser", ms=2.0))
    assert [each.ms for each in held] == [3.0, 2.0]


def test_the_latest_right_result_for_the_same_gpu_and_versions_is_reused(tmp_path):
    stored = [
        measured("eager", ms=1.0),
        measured("eager", ms=2.0, date="2002-01-01"),
        measured("eager", date="2003-01-01", error=1.0),
        measured("eager", date="2003-01-01", failure="It ran out of time."),
        measured("eager", date="2003-01-01", hardware={"gpu": "B"}),
        measured("eager", date="2003-01-01", versions={"torch": "2"}),
        measured("eager", date="2003-01-01", workload="bert_base"),
    ]
    paths = [tmp_path / f"{number}.json" for number in range(len(stored))]
    for path, each in zip(paths, stored, strict=True):
        results.record(path, each)
    reused = results.stored_like(measured("eager"), paths)
    assert (reused.ms, reused.reused_from) == (2.0, "1.json")
    assert results.stored_like(measured("eager_graph"), paths) is None


def columns(held, capsys, *keys):
    show(results.results_table(held))
    lines = [line.split("|") for line in capsys.readouterr().out.splitlines() if "|" in line]
    header, _, *rows = ([cell.strip() for cell in line] for line in lines)
    return [[row[header.index(key)] for key in keys] for row in rows]


def test_each_kind_of_workload_is_held_to_its_own_goal(tmp_path, capsys):
    kernels = [{"name": "matmul", "microseconds": 7.0}, {"name": "Memcpy DtoD", "microseconds": 9}]
    held = recorded(
        tmp_path / "r.json",
        measured("fuser", ms=0.3),
        measured("fuser_fp8", workload="sdxl_unet", ms=19.0, error=0.05),
        measured("fuser", workload="residual_matmul", kernels=kernels),
        measured("fuser", workload="vit_base", ms=0.9),
        measured("torch_compile", workload="vit_base"),
        measured("fuser", workload="vae_decoder"),
    )
    goals = ["0.235 ms: MISSED", "20 ms: met", "7.0 of 7.5 us: met", "1 ms: met", "", ""]
    assert columns(held, capsys, "goal") == [[goal] for goal in goals]


@pytest.mark.parametrize(
    ("workload", "peer"), [("resnet50", "reduce_overhead"), ("sd15_unet", "torch_compile")]
)
def test_a_cold_start_and_peak_memory_are_set_beside_reduce_overhead(
    workload, peer, tmp_path, capsys
):
    held = recorded(
        tmp_path / "r.json",
        measured("fuser", workload=workload, start_seconds=10, peak_bytes=90),
        measured("torch_compile", workload=workload, start_seconds=99, peak_bytes=999),
        measured(peer, workload=workload, start_seconds=40, peak_bytes=100),
    )
    assert columns(held, capsys, "cold ratio", "peak ratio")[0] == ["0.25", "0.90"]


def test_the_table_gives_a_speed_up_only_for_a_right_answer(tmp_path, capsys):
    held = recorded(
        tmp_path / "r.json",
        measured("fuser", ms=0.25),
        measured("fuser_frozen", ms=0.125, error=0.5),
        measured("torch_compile", reused_from="old.json"),
        replace(BLANK, contender="eager", failure="It ran out of time."),
    )
    assert columns(held, capsys, "ms", "speed-up", "note") == [
        ["0.25", "4.00", ""],
        ["", "", "WRONG"],
        ["1", "1.00", "reused"],
        ["", "", "FAILED"],
    ]
