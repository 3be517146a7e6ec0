"""The code and the specs of the manual, and those in runs/."""

import re
import runpy
import sys

import numpy as np
import pytest

import fastar
from fastar.runner.execution.plan import RunPlan
from fastar.runner.spec import load_spec
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def find_code_blocks(page):
    return re.findall(r"^```(toml|python)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_code_blocks(page)], ids=lambda p: p.name
)
def test_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    names = {"__name__": "__main__"}
    for language, text in find_code_blocks(page):
        if language == "toml":
            (tmp_path / "spec.toml").write_text(text, "utf-8")
            groups = fastar.run("spec.toml").children.values()
            assert all((group["status"] == "ok").all() for group in groups)
        elif file := re.match(r"# (\w+\.py)\n", text):
            (tmp_path / file[1]).write_text(text, "utf-8")
        else:
            exec(compile(text, page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("path", sorted(ROOT.glob("runs/*.toml")), ids=lambda path: path.name)
def test_every_shipped_spec_is_valid(path):
    assert RunPlan(load_spec(path)).point_tasks


def test_every_shipped_spec_is_shown():
    gallery, papers = ((ROOT / f"docs/{x}.md").read_text("utf-8") for x in ("gallery", "papers"))
    shown = re.findall(r"fastar run runs/(\S+)\.toml", gallery + papers)
    shown += re.findall(r'src="figures/(\S+)\.png"', papers)
    names = {re.sub("-(left|right|exact)$", "", path.stem) for path in ROOT.glob("runs/*.toml")}
    assert names == set(shown)


def test_the_first_spec_and_the_scripts_that_read_it(tmp_path, monkeypatch, capsys):
    fastar.run(ROOT / "runs/first.toml", tmp_path / "first.h5")
    monkeypatch.setattr(sys, "argv", ["read.py", str(tmp_path / "first.h5")])
    plain, labelled = (runpy.run_path(ROOT / f"runs/read_with_{x}.py") for x in ("h5py", "xarray"))
    gap = plain["replicas"].mean(axis=0) - plain["theory"]
    np.testing.assert_allclose(
        labelled["deviation"], gap[np.isin(plain["alpha"], labelled["deviation"].alpha)], atol=1e-15
    )
    assert abs(labelled["deviation"] / labelled["error"])[1:].values.max() < 5
    assert capsys.readouterr().out.count("AR learning") == 2
