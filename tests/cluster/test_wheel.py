import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from tests.cluster.study import CHECKOUT, QUICK
from tests.outputs import results_in

pytestmark = pytest.mark.cluster


def test_the_wheel_runs_the_main_job_away_from_the_checkout(bids, expected, tmp_path):
    source, venv, out = tmp_path / "source", tmp_path / "venv", tmp_path / "out"
    unwanted = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(CHECKOUT / "bids_odfglow", source / "bids_odfglow", ignore=unwanted)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(CHECKOUT / name, source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    files = {str(path.relative_to(source)) for path in package.rglob("*") if path.is_file()}
    assert files <= set(zipfile.ZipFile(wheel).namelist())
    shutil.rmtree(source)

    # The dependencies are borrowed. A path in a .pth file does not bring the editable install.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    python = venv / "bin" / "python"
    subprocess.run([*pip, "--python", python, "install", "--no-deps", wheel], check=True)
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    # As on a cluster: no HOME to write to, and another tool's Nipype settings lying about.
    (tmp_path / "nipype.cfg").write_text("[logging]\nlog_to_file = true\nlog_directory = /no/such")
    homeless = os.environ | {"PATH": os.defpath, "PYTHONPATH": "", "HOME": os.devnull}
    bare = {"cwd": tmp_path, "env": homeless, "check": True}
    where = [python, "-c", "import bids_odfglow; print(bids_odfglow.__file__)"]
    assert str(venv) in subprocess.run(where, capture_output=True, text=True, **bare).stdout
    command = [venv / "bin" / "bids-odfglow", bids, out, "group", *QUICK, "--device=cpu"]
    subprocess.run(command, **bare)
    assert results_in(out) == expected
    assert not (tmp_path / "pypeline.log").exists()
