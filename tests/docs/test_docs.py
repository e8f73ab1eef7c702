import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs.ops_page import page

ROOT = Path(__file__).parents[2]


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / name).read_text(), re.DOTALL)


PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name, "python")])
def test_the_examples_run_and_print_what_is_shown(name, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks(name, "python")), {})
    printed = capsys.readouterr().out
    assert [shown for shown in blocks(name, "text") if shown not in printed] == []


def test_the_recipes_for_contributors_work(tmp_path):
    """In a process of their own, since they add to fuser's tables."""
    (tmp_path / "recipes.py").write_text("\n".join(blocks("CONTRIBUTING.md", "python")))
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "recipes.py"], cwd=tmp_path, env=os.environ | paths, check=True)


def test_the_list_of_ops_is_current():
    assert (ROOT / "docs/ops.md").read_text() == page()


def test_every_link_leads_to_a_file():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    links = [(p, to) for p in pages for to in re.findall(r"\]\(([\w./-]+\.md)", p.read_text())]
    assert links and [(p.name, to) for p, to in links if not (p.parent / to).exists()] == []
