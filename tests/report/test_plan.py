import json

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import fuser


@pytest.fixture
def plan():
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 8)).to("meta")
    return fuser.explain(lambda x: model(x).sort().values, (torch.empty(4, 32, device="meta"),))


def test_the_dictionary_has_the_promised_keys_and_adds_up(plan):
    facts = json.loads(json.dumps(plan.to_dict()))
    first, second, fallback = facts["groups"]
    assert (facts["target"], facts["unique_kernels"]) == ("sm90", 2)
    assert facts["launches"] == first["launches"] + second["launches"] + fallback["launches"]
    assert facts["weight_bytes"] == 4 * (33 * 64 + 65 * 8)
    assert 0 < facts["peak_live_bytes"] <= facts["arena_bytes"]
    assert (first["template"], first["ops"]) == ("matmul", ["aten.linear", "aten.relu"])
    assert (first["flops"], first["bytes"]) == (2 * 4 * 32 * 64, 4 * (4 * 32 + 33 * 64 + 4 * 64))
    assert [each["op"] for each in facts["fallbacks"]] == ["aten.sort"]


def test_the_table_shows_each_group_and_each_fallback(plan):
    table = str(plan)
    assert "linear relu" in table and "aten.sort runs in PyTorch" in table
    assert f"sm90: {plan.launches} launches of 2 kernels" in table


def test_an_unknown_target_is_refused_with_the_known_ones():
    with pytest.raises(fuser.FuserError, match=r"no target 'sm75'\nChoose from sm80"):
        fuser.explain(torch.relu, (torch.ones(1),), target="sm75")


def test_planning_does_not_depend_on_the_default_device():
    def function(q, table):
        doubled = table[torch.arange(8, device=q.device) // 2]
        return F.scaled_dot_product_attention(q, doubled[None], q, is_causal=True)

    inputs = torch.empty(1, 8, 16), torch.empty(4, 16)
    with torch.device("meta"):
        sources = fuser.explain(function, inputs).sources()
    assert sources == fuser.explain(function, inputs).sources()


@pytest.mark.parametrize("setting", ["ieee", "tf32"])
def test_the_switch_for_convolutions_alone_is_followed_and_kept(setting):
    switch = torch.backends.cudnn.conv
    before, switch.fp32_precision = switch.fp32_precision, setting
    try:
        plan = fuser.explain(F.conv2d, (torch.empty(1, 16, 8, 8), torch.empty(16, 16, 3, 3)))
        assert switch.fp32_precision == setting
    finally:
        switch.fp32_precision = before
    assert f'input_precision="{setting}"' in "".join(plan.sources().values())


def test_the_token_that_orders_collectives_is_no_launch_or_result(tmp_path, monkeypatch):
    def function(x):
        dist.all_reduce(total := x.relu())
        return total + 1

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        plan = fuser.explain(function, (torch.empty(8),))
    finally:
        dist.destroy_process_group()
    (collective,) = (each for each in plan.to_dict()["groups"] if each["template"] == "fallback")
    assert (collective["launches"], collective["results"]) == (2, ["float32[8]"])
    page = plan.to_html()
    assert plan.to_dict()["fallbacks"][0]["op"] in page and page.count('data-id="result_') == 1
