"""The page, in a browser. Its GPU views are tested on results that are made up here."""

import json
import math

import pytest
from playwright.sync_api import expect

from perf import __main__ as commands
from perf.dashboard.charts import Value
from perf.dashboard.measured import roofline_point, speed_up
from perf.files import RESULTS, files_at
from perf.planning import stored_plannings
from tests.browser import HOSTILE
from tests.perf.command import perf
from tests.perf.synthetic import measured, recorded

FIGURES = {
    "launches": 50,
    "start_seconds": 30.0,
    "warm_start_seconds": 3.0,
    "load_seconds": 1.0,
    "new_shape_seconds": [0.2, 0.3, 0.9],
    "new_shape_compiles": 1,
    "peak_bytes": 10**8,
    "flops": 8 * 10**9,
    "moved_bytes": 10**8,
    "roof_flops_per_second": 7e14,
    "roof_bytes_per_second": 3e12,
    "kernels": [{"name": f"kernel{n}", "launches": 2, "microseconds": 1.0 + n} for n in range(15)],
}
# The pieces of text that leave their chart, or lie on one another.
ILLEGIBLE = """[...document.querySelectorAll("svg")].flatMap((svg) => {
    const whole = svg.getBoundingClientRect();
    const boxes = [...svg.querySelectorAll("text")].map((t) => [t, t.getBoundingClientRect()]);
    const across = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left);
    const down = (a, b) => Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top);
    return boxes.filter(([t, a]) => across(a, whole) < a.width - 2 || down(a, whole) < a.height - 2
        || boxes.some(([u, b]) => t !== u && across(a, b) > 2 && down(a, b) > 3)
    ).map(([t]) => t.textContent);
})"""


def text_of(folder, *arguments):
    assert perf("dashboard", *arguments, "--output", folder / "out" / "d.html").exit_code == 0
    return (folder / "out" / "d.html").read_text()


def section(page, title, part=1):
    return page.locator(f"#part-{part} section:has(h3:text-is('{title}'))")


def words(page, title, part=1):
    return set(section(page, title, part).locator("svg text").all_text_contents())


@pytest.fixture(scope="module")
def two_gpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    recorded(folder / "old.json", measured("fuser", ms=0.5, commit="1111aaaa2222"))
    new = {"date": "2002-01-01", "commit": "3333bbbb4444", **FIGURES}
    recorded(
        folder / "new.json",
        measured("fuser", ms=0.25, **new),
        measured("torch_compile", **new),
        measured("eager", ms=4.0, **new),
        measured("eager_graph", versions={"torch": "0"}, **new),
        measured("fuser", workload="bert_base", error=0.5, **new),
        measured("fuser", workload="vit_base", error=math.inf, **new),
        measured("fuser", workload="mobilebert", failure="It ran out of time.\nOutput", **new),
        measured("fuser", workload="retired", **new),
    )
    kernels = [{"name": HOSTILE[-40:], "launches": 1, "microseconds": 5.0}]
    hostile = {"hardware": {"gpu": HOSTILE}, "date": "2003", "kernels": kernels}
    recorded(folder / "other.json", measured("fuser", workload="fusion_geglu_odd", **hostile))
    return text_of(folder, "--results", folder)


def test_each_gpu_has_every_view_that_was_measured_on_it_and_no_other(two_gpus, opened):
    page = opened(two_gpus)
    assert page.locator("h2").all_text_contents() == ["A", HOSTILE]
    assert page.locator("#part-1 section:has(svg) h3").all_text_contents() == [
        *("Speed-up over torch_compile", "Speed-up over eager"),  # eager_graph's versions differ
        *("Launches", "Cold compile", "Warm start", "Load", "New shapes", "Memory", "Error"),
        *("Time by kernel", "Roofline", "Trend"),
    ]
    assert page.locator("#part-2 section:has(svg) h3").all_text_contents() == [
        "Error",
        "Time by kernel",
    ]
    assert {"2 x kernel14", "15", "3 others", "6"} <= words(page, "Time by kernel")
    assert {"float16 matmul: 700 TFLOP/s", "Copies reach 3 TB/s"} <= words(page, "Roofline")
    assert {"1111aaaa", "3333bbbb"} <= words(page, "Trend")
    expect(section(page, "Hardware, versions and commits")).to_contain_text("3333bbbb")
    assert page.locator(".notice").count() == 0 and page.evaluate(ILLEGIBLE) == []


def test_a_wrong_or_failed_result_is_called_out_and_has_no_time(two_gpus, opened):
    page = opened(two_gpus)
    assert page.locator(".alarm").all_text_contents() == [
        "bert_base, fuser: The answer is not right.",
        "mobilebert, fuser: It ran out of time.",
        "vit_base, fuser: The answer is not right.",
    ]
    charted = set(page.locator("section:not(:has(h3:text-is('Error'))) text").all_text_contents())
    assert "resnet50" in charted and charted.isdisjoint({"bert_base", "mobilebert", "vit_base"})
    assert "bert_base" in words(page, "Error")


def test_the_contents_lead_to_sections_and_names_stay_text(two_gpus, opened):
    page = opened(two_gpus)
    page.click("nav a:text-is('Roofline')")
    expect(section(page, "Roofline")).to_be_in_viewport()
    chart = section(page, "Time by kernel", 2).locator("svg")
    assert f"1 x {HOSTILE[-40:]}" in words(page, "Time by kernel", 2)
    page.click("summary:text-is('fusion_geglu_odd')")
    expect(chart).to_be_hidden()
    assert page.locator("img, script").count() == 0


def test_what_is_plotted_follows_from_the_measurements():
    ours = measured("fuser", ms=2.0, bursts_ms=[1.0, 2.0, 4.0], **FIGURES)
    assert speed_up(ours, measured("eager", ms=6.0, bursts_ms=[5, 6, 8])) == Value(3, 1.25, 8)
    assert roofline_point(ours) == (80, 4)


def test_with_nothing_stored_it_plans_and_says_that_this_is_not_a_gpus(opened, tmp_path):
    (planned,) = json.loads(perf("plan", "tiny_classifier", "--json").stdout)
    page = opened(text_of(tmp_path, "tiny_classifier", "--results", tmp_path))
    expect(page.locator(".notice")).to_contain_text("no results from a GPU")
    expect(page.locator("article")).to_contain_text("Planned, not measured on a GPU")
    assert {str(planned["launches"]), "torch.compile (quoted)"} <= words(page, "Launches")
    expect(section(page, "Launches")).to_contain_text("not our measurements")
    assert f"{planned['moved_bytes'] / 1e6:.3g}" in words(page, "Bytes moved")
    assert "CPU seconds" in words(page, "Planning time")


@pytest.mark.slow
def test_saved_plannings_make_a_trend(opened, tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "RESULTS", tmp_path)
    for commit in ("first", "second"):
        monkeypatch.setenv("FUSER_COMMIT", commit)
        assert perf("plan", "fusion_matmul_small", "--save").exit_code == 0
        next(tmp_path.glob("*-plan.json")).rename(tmp_path / f"{commit}.json")
    page = opened(text_of(tmp_path))
    assert {"first", "second", "fusion_matmul_small"} <= words(page, "Trend of launches")


@pytest.mark.slow
def test_the_stored_results_make_a_legible_page(opened, tmp_path):
    assert stored_plannings(files_at(RESULTS))
    page = opened(text_of(tmp_path))
    assert page.locator("svg").count() >= 6 and page.evaluate(ILLEGIBLE) == []
