import pytest

from tests.perf.command import perf
from tests.perf.synthetic import measured, recorded

STEADY = [0.99, 1.0, 1.0, 1.0, 1.01]


def run(bursts=STEADY, contender="fuser", **more):
    fields = {"start_seconds": 20.0, "peak_bytes": 10**9, "new_shape_seconds": [0.1, 0.5, 9]}
    return measured(contender, ms=sorted(bursts)[2], bursts_ms=bursts, **fields | more)


@pytest.fixture
def compare(tmp_path):
    def compared(before, after, *options):
        recorded(tmp_path / "a.json", *before)
        recorded(tmp_path / "b.json", *after)
        return perf("compare", tmp_path / "a.json", tmp_path / "b.json", *options)

    return compared


@pytest.mark.parametrize(
    ("before", "after", "regression"),
    [
        (run(), run([1.04] * 5), None),
        (run(), run([0.5] * 5), None),
        (run(), run([1.06] * 5), "slower"),
        (run([0.8, 0.9, 1.0, 1.1, 1.2]), run([1.0, 1.1, 1.15, 1.2, 1.3]), None),
        (run([1, 1, 1, 1, 9]), run([0.1, 1.2, 1.2, 1.2, 1.2]), "slower"),  # strays hide nothing
        (run(), run([0.5] * 5, error=0.3), "wrong"),
        (run(), run(error=float("inf")), "wrong"),
        (run(), run(failure="It ran out of time."), "failed"),
        (run(), run(error=None), "failed"),  # it was stopped before its answer was checked
        (run(), run(contender="fuser_frozen"), "vanished"),
        (run([0.1] * 5, error=0.3), run(), None),  # a wrong answer's time is no baseline
        (run(), run(start_seconds=25.0), None),
        (run(), run(start_seconds=40.0), "cold start x2.00"),
        (run(start_seconds=0.5), run(start_seconds=1.5), None),
        (run(), run(start_seconds=None), None),
        (run(), run(new_shape_seconds=[1.0]), "new shape x2.00"),
        (run(), run(peak_bytes=2 * 10**9), "peak memory x2.00"),
    ],
)
def test_it_fails_only_on_a_regression_beyond_the_noise(compare, before, after, regression):
    ended = compare([before], [after])
    assert ended.exit_code == bool(regression)
    assert f"| {regression} " in ended.stdout if regression else "0 of 1" in ended.stdout


def test_the_tolerance_and_the_workloads_can_be_chosen(compare):
    before, after = [run(), run(workload="bert_base")], [run([1.1] * 5)]
    assert compare(before, after, "resnet50").exit_code == 1
    assert compare(before, after, "--tolerance=0.2").exit_code == 1
    assert compare(before, after, "resnet50", "--tolerance=0.2").exit_code == 0
    assert compare(before, after, "sdxl_unet").exit_code == 2


def test_a_slower_peer_is_no_regression_and_new_versions_are_told(compare):
    after = [run(versions={"torch": "2"}), run([5.0] * 5, "eager")]
    ended = compare([run(), run(contender="eager")], after)
    assert ended.exit_code == 0 and "torch 1 -> 2" in ended.stdout


def test_different_gpus_are_refused(compare):
    ended = compare([run()], [run(), run(hardware={"gpu": "B"})])
    assert ended.exit_code == 2
    assert "no earlier results of fuser's on B, only on A" in ended.stderr


def test_a_folder_means_its_latest_results_for_that_gpu_but_for_the_new_file(tmp_path):
    recorded(tmp_path / "z.json", run([0.1] * 5))
    recorded(tmp_path / "y.json", run(date="2002", commit="baseline"))
    recorded(tmp_path / "x.json", run([0.1] * 5, date="2003", hardware={"gpu": "B"}))
    for ms, status in ((1.0, 0), (2.0, 1)):
        recorded(tmp_path / "new.json", run([ms] * 5, date="2004"))
        ended = perf("compare", tmp_path, tmp_path / "new.json")
        assert ended.exit_code == status and "| baseline " in ended.stdout


@pytest.mark.parametrize("text", ["", "[1]", "{}", '{"measurements": [{"ms": 1}]}'])
def test_a_file_without_results_is_refused_by_name(text, tmp_path):
    recorded(tmp_path / "good.json", run())
    (tmp_path / "bad.json").write_text(text)
    ended = perf("compare", tmp_path / "good.json", tmp_path / "bad.json")
    assert ended.exit_code == 2 and "bad.json" in ended.stderr


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    recorded(tmp_path / "a.json", run())
    text = (tmp_path / "a.json").read_text()
    (tmp_path / "b.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert perf("compare", tmp_path / "a.json", tmp_path / "b.txt").exit_code == 0
