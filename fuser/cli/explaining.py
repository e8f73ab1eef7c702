"""`fuser explain`."""

import json
from dataclasses import asdict
from pathlib import Path

from fuser.cli.arrays import load_inputs
from fuser.cli.opening import open_models
from fuser.cli.request import Request, notify
from fuser.replacing import require_not_inputs


def explain_program(
    request: Request,
    target: str,
    *,
    as_json: bool,
    html: Path | None,
    build: bool,
    dump: Path | None,
) -> None:
    (model,) = open_models(request)
    inputs = load_inputs(request.inputs, model.arguments) if request.inputs else None
    plan = model.plan(inputs, target)
    described = plan.to_dict()
    sources = {dump / f"{name}.py": text for name, text in plan.sources().items()} if dump else {}
    require_not_inputs([*sources, *filter(None, [html])], model.files)
    if dump:  # before the build, so that a kernel that fails there can be read
        dump.mkdir(parents=True, exist_ok=True)
        for path, source in sources.items():
            path.write_text(source, encoding="utf-8")
        notify(f"wrote {described['unique_kernels']} kernels to {dump}")
    if html:
        html.write_text(plan.to_html(request.file.name), encoding="utf-8")
        notify(f"wrote {html}")
    if not as_json:
        print(plan, flush=True)
    if build:
        notify(f"building {described['unique_kernels']} kernels for {target}")
        described["builds"] = [asdict(built) for built in plan.build()]
    if as_json:
        print(json.dumps(described, indent=2))
    elif build:
        spilling = sum(bool(built["spilled_bytes"]) for built in described["builds"])
        print(f"built {len(described['builds'])} kernels for {target}; {spilling} spill registers")
