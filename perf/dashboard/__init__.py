"""One static page of charts: a part for each GPU, and one for each target that was planned for."""

from fuser.report.pages import render_page
from perf.dashboard.measured import measured_part
from perf.dashboard.planned import planned_part
from perf.planning import Planning
from perf.provenance import is_simulator
from perf.results import Measurement


def dashboard_page(measurements: list[Measurement], plannings: list[Planning]) -> str:
    """Both lists are oldest first."""
    gpus = dict.fromkeys(each.gpu for each in measurements)
    targets = dict.fromkeys(plan.target for run in plannings for plan in run.plans)
    parts = [
        *(measured_part([each for each in measurements if each.gpu == gpu]) for gpu in gpus),
        *(planned_part(plannings, target) for target in targets),
    ]
    has_gpu = any(gpu and not is_simulator(gpu) for gpu in gpus)
    return render_page("dashboard", parts=parts, has_gpu=has_gpu)
