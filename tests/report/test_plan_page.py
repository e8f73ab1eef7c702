"""`Plan.to_html`, as a user meets it in a browser."""

import re

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

import fuser
from fuser.report.plan import Plan
from fuser.targets.config import Config
from perf.planning import Exported
from perf.workloads import WORKLOADS
from tests.browser import HOSTILE

# The boxes whose text does not fit in them.
CLIPPED = """[...document.querySelectorAll(".box, .box > *")]
    .filter((e) => e.scrollWidth > e.clientWidth || e.scrollHeight > e.clientHeight)
    .map((e) => e.textContent)"""


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.Linear(1024, 2048), nn.GELU(), nn.Linear(2048, 1024)) for _ in range(2)
        )

    def forward(self, x):
        x = x + self.first(x)
        return (x + self.second(x)).softmax(0).sort().values


@pytest.fixture(scope="module")
def plan():
    with torch.device("meta"):
        return fuser.explain(Blocks(), (torch.empty(512, 1024),))


@pytest.fixture
def page(plan, opened):
    return opened(plan.to_html("blocks"))


def ids(locator, key="id"):
    return locator.evaluate_all(f"(found) => found.map((each) => each.dataset.{key})")


def matches(page):
    return ids(page.locator(".box.group:not(.dim)"))


def test_every_group_is_drawn_with_its_wires(plan, page):
    names = [group["name"] for group in plan.to_dict()["groups"]]
    assert ids(page.locator(".box")) == ["input_0", *names, "result_0"]
    assert ids(page.locator(".wire[data-to=matmul_3]"), "from") == ["matmul_1", "matmul_2"]
    assert page.evaluate(CLIPPED) == []
    expect(page.locator("header")).to_contain_text(f"{plan.launches} launches")
    expect(page.locator("#detail .alarm")).to_contain_text("aten.sort")


def test_a_click_shows_the_ops_the_reason_the_config_and_the_source(plan, page):
    step = plan.schedule.steps[2]
    page.click(".box[data-id=matmul_2]")
    expect(page.locator("#detail h2")).to_have_text("matmul_2")
    expect(page.locator(".ops tr")).to_have_text(["aten.linear second.0", "aten.gelu second.1"])
    expect(page.locator(".stops")).to_contain_text("aten.linear in matmul_3: each tile")
    expect(page.locator(".config")).to_have_text(f"matmul {step.config}")
    assert page.text_content("#detail pre").strip() == step.kernels[0].source.strip()
    assert sorted(ids(page.locator(".wire.lit"), "to")) == ["matmul_2", "matmul_3"]


def test_links_keys_and_the_back_button_move_between_groups(plan, opened):
    page = opened(plan.to_html(), "#matmul_2")
    heading = page.locator("#detail h2")
    page.click(".stops a")
    expect(heading).to_have_text("matmul_3")
    page.go_back()
    expect(heading).to_have_text("matmul_2")
    page.keyboard.press("k")
    expect(heading).to_have_text("matmul_1")
    page.click("#strip a[data-kind=fallback]")
    expect(page.locator("#detail .alarm")).to_contain_text("aten.sort runs in PyTorch")
    page.click("h1 a")
    expect(heading).to_have_text("The whole plan")


def test_a_search_and_a_filter_narrow_the_groups(page):
    page.keyboard.press("/")
    page.keyboard.type("GELU")
    assert matches(page) == ["matmul_0", "matmul_2"]
    for name in ("matmul_0", "matmul_2", "matmul_0"):
        page.keyboard.press("Enter")
        expect(page.locator("#detail h2")).to_have_text(name)
    expect(page.locator("#found")).to_have_text("1 of 2 groups")
    page.fill("#search", "gelu second.0.weight")
    assert matches(page) == ["matmul_2"]
    page.fill("#search", "nothing")
    page.click("#next")
    expect(page.locator("#found")).to_have_text("0 groups")
    page.click("text=Find its 2 launches")
    assert matches(page) == ["matmul_0", "matmul_2"]
    page.fill("#search", "")
    page.click("button[data-kind=fallback]")
    assert matches(page) == ["fallback_5"]


def test_a_library_call_is_shown_with_the_kernel_that_follows_it(plan, opened):
    step = plan.schedule.steps[0]
    library = Config("cublas", 0, 0, warps=0, library=True)
    page = opened(Plan(plan.schedule.configured({step.signature: library})).to_html(), "#cublas_0")
    expect(page.locator(".config")).to_have_text("cublas library")
    expect(page.locator("#detail pre")).to_contain_text("# pointwise: aten.gelu")


def test_each_distinct_source_is_in_the_page_once(plan):
    distinct = set(plan.sources().values())
    assert plan.to_html().count("<pre>") == len(distinct) < len(plan.schedule.generated)


def test_names_stay_text(opened):
    model = nn.Sequential()
    model.add_module(name := HOSTILE.replace(".", ""), nn.Linear(8, 8))
    page = opened(fuser.explain(model, (torch.empty(2, 8),)).to_html(HOSTILE), "#matmul_0")
    assert page.text_content("h1") == HOSTILE and page.title().startswith(HOSTILE)
    assert f"{name}.weight" in page.text_content("#detail")
    page.fill("#search", name)
    assert matches(page) == ["matmul_0"]
    assert page.locator("img").count() == 0 and page.evaluate("window.ran") is None


def test_the_name_of_a_programs_file_stays_text(opened, tmp_path):
    path = tmp_path / "<img src=x onerror=alert(1)>\udcff.mlir"
    path.write_text(
        "func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {\n"
        "  %y = stablehlo.negate %x : tensor<4xf32>\n  return %y : tensor<4xf32>\n}"
    )
    page = opened(fuser.explain(path).to_html(), "#pointwise_0")
    expect(page.locator(".ops")).to_contain_text("<img src=x onerror=alert(1)>\ufffd.mlir:2")
    expect(page.locator(".ops")).not_to_contain_text(str(tmp_path))
    assert page.locator("img").count() == 0


def test_a_plan_with_no_groups_has_a_page(opened):
    page = opened(fuser.explain(lambda x: x[1:], (torch.empty(2),)).to_html())
    assert ids(page.locator(".box")) == ["input_0", "result_0"]


@pytest.mark.parametrize("name", ["mobilebert", pytest.param("sdxl_unet", marks=pytest.mark.slow)])
def test_a_large_plan_stays_small_and_its_last_group_can_be_found(name, opened):
    plan = Exported(WORKLOADS[name].build("meta")).plan("sm90", freeze=False)
    groups = plan.to_dict()["groups"]
    page = opened(text := plan.to_html(name))
    assert len(text) < 4000 * len(groups) and not re.search("https?:", text)
    assert page.evaluate(CLIPPED) == []
    assert page.locator("#graph").evaluate("(e) => e.scrollWidth <= e.clientWidth")
    page.fill("#search", groups[-1]["place"])
    page.click("#previous")
    expect(page.locator(f".box[data-id={groups[-1]['name']}]")).to_be_in_viewport()
    expect(page.locator("#detail pre").first).to_contain_text("@triton.jit")
