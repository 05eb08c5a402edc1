"""Both distributions install and run outside the checkout."""

import os
import shutil
import subprocess
import sys
import tomllib

import pytest

import amgn
from amgn_kernels.backends import cpp
from tests.environments import BRIEF, ROOT, fresh_clone, python_with


@pytest.fixture
def run(tmp_path):
    def run(*command, **environment):
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def install(run, folder, fragment=""):
    """Build a wheel from a git URL, and install it alone into a folder, which is returned."""
    source, site = fresh_clone(folder / "source"), folder / "site"
    pip, offline = [sys.executable, "-m", "pip"], ["--no-deps", "--no-index"]
    # Unoptimised, because this tests the packaging and the full build is slow.
    build = {"AMGN_CXXFLAGS": "-O0", "AMGN_LIBRARIES": f"portable,{cpp.instruction_set()}"}
    url = f"git+file://{source}{fragment}"
    run(*pip, "wheel", *offline, "--no-build-isolation", "--no-cache-dir", url, **build)
    run(*pip, "install", *offline, "--target", site, *folder.glob("amgn*.whl"))
    shutil.rmtree(source)
    return site


def test_the_kernels_run_with_only_torch(run, tmp_path):
    alone = tomllib.loads((ROOT / "kernels/pyproject.toml").read_text())["project"]
    assert alone["version"] == amgn.__version__ and alone["dependencies"] == ["torch>=2.5"]
    site = install(run, tmp_path, "#subdirectory=kernels")
    assert {path.name for path in site.iterdir()} == {
        "amgn_kernels",
        f"amgn_kernels-{alone['version']}.dist-info",
    }
    command = python_with(alone["dependencies"], tmp_path / "venv"), "-m", "amgn_kernels"
    environment = {"PYTHONPATH": f"{site}:{BRIEF}", "TRITON_INTERPRET": "0"}
    assert "cpp        ok" in run(*command, "doctor", **environment)
    table = run(*command, "bench", "--rehearse", "--no-compile", **environment)
    assert "| sparse " in table and "PyG is not installed" in table


def test_a_wheel_from_a_git_url_trains_and_predicts(run, tmp_path):
    site = install(run, tmp_path)
    script = f"""
import amgn, amgn_kernels, amgn_train.cli
assert all(m.__file__.startswith({str(site)!r}) for m in (amgn, amgn_kernels, amgn_train))
arguments = "--recipe tiny --train site/amgn/sample/train.json --out model".split()
amgn_train.cli.app(arguments, standalone_mode=False)
print(amgn_kernels.backend_for("cpu", __import__("torch").float32))
print(amgn.Pipeline.from_pretrained("model")("Where?", [("Rome", ["In Italy."])]).supporting_facts)
"""
    assert run(sys.executable, "-c", script, PYTHONPATH=f"{site}:{BRIEF}").splitlines() == [
        "cpp",
        "(('Rome', 0),)",
    ]
    for folder in ("amgn/starter", "amgn/fast", "amgn/sample", "amgn/explain"):
        packaged, wanted = (
            {p.name for p in (root / folder).rglob("*.*") if p.suffix != ".pyc"} for root in (site, ROOT)
        )
        assert packaged == wanted
    assert "predict" in run(site / "bin/amgn", "--help", PYTHONPATH=str(site))
    for command in ("amgn-train", "amgn-study"):
        assert "--recipe" in run(site / "bin" / command, "--help", PYTHONPATH=str(site))
