"""Correction by FSL's topup and eddy, through Nipype's interfaces."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import chdir
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nipype.interfaces import fsl

from bids_odfglow.diffusion.correction import Corrected
from bids_odfglow.diffusion.series import Series
from bids_odfglow.errors import DataError, SettingsError
from bids_odfglow.io.formats import eddy as files

# From FSL 6.0.6, up to 6.0.5, and before 5.0.10. Since 6.0.6 `eddy` is a script that would take a
# GPU that the job was not given, so it comes last.
_CPU_EDDIES = ("eddy_cpu", "eddy_openmp", "eddy")


@dataclass(frozen=True)
class Fsl:
    """The programs of an installation."""

    topup: Path
    eddy_cpu: Path | None
    eddy_cuda: Path | None


def find_fsl(cuda: bool) -> Fsl | None:
    """topup and eddy in FSLDIR or on PATH. A CUDA build counts only if `cuda` is set."""
    home = [Path(os.environ["FSLDIR"], "bin")] if os.environ.get("FSLDIR") else []
    for folder in (*home, *map(Path, os.get_exec_path())):
        builds = [path.name for path in folder.glob("eddy_cuda*")] if cuda else []
        # An unnumbered name is the build that the site chose; after it, the newest.
        builds.sort(key=lambda name: [-int(part) for part in re.findall(r"\d+", name)])
        topup, on_cpu = _first(folder, ["topup"]), _first(folder, list(_CPU_EDDIES))
        on_gpu = _first(folder, builds)
        if topup and (on_cpu or on_gpu):
            return Fsl(topup, on_cpu, on_gpu)
    return None


def correct_with_fsl(
    runs: Sequence[Series], reverse: Sequence[Series], scratch: Path, device: torch.device
) -> Corrected:
    """Run topup on a reverse phase-encoded pair, if any, then eddy. Logs stay in `scratch`."""
    found = find_fsl(cuda=device.type == "cuda")
    if found is None:
        raise SettingsError("FSL's eddy and topup are not on this node's PATH or in its FSLDIR")
    staged = files.stage(runs, reverse, scratch.absolute(), device)
    with chdir(scratch):
        if staged.has_field:
            _run(_topup(staged), found.topup, torch.get_num_threads())
        notes = _run_eddy(staged, found)
    corrected = files.collect(staged, runs[0])
    for image in scratch.glob("*.nii.gz"):
        image.unlink()
    return replace(corrected, notes=(*corrected.notes, *notes))


def _run_eddy(staged: files.Staged, found: Fsl) -> list[str]:
    """Run the CUDA build or, failing that, the CPU's. Returns notes for the user."""
    notes = []
    if found.eddy_cuda:
        try:
            _run(_eddy(staged), found.eddy_cuda, 1)
            return []
        except DataError as error:
            # Commonly, the build does not match the node's CUDA libraries.
            if not found.eddy_cpu:
                raise
            notes.append(f"eddy ran on the CPU, as {error}.")
    assert found.eddy_cpu, "an installation has one build or the other"
    _run(_eddy(staged), found.eddy_cpu, torch.get_num_threads())
    return notes


class _Topup(fsl.TOPUP):  # type: ignore[misc]
    _output_type = "NIFTI_GZ"


class _Eddy(fsl.Eddy):  # type: ignore[misc]
    _output_type = "NIFTI_GZ"

    def _format_arg(self, name: str, spec: Any, value: Any) -> Any:
        # Nipype would make this path absolute, and hand it to a shell unquoted.
        return spec.argstr % value if name == "out_base" else super()._format_arg(name, spec, value)


def _topup(staged: files.Staged) -> Any:
    # The usual schedule halves the grid, which an odd size does not allow.
    config = "b02b0_1.cnf" if any(size % 2 for size in staged.shape) else "b02b0.cnf"
    return _Topup(in_file=files.B0S, encoding_file=files.ACQP, out_base=files.TOPUP, config=config)


def _eddy(staged: files.Staged) -> Any:
    directions = staged.table.directions[staged.table.weighted]
    # eddy's guide advises the linear model for few directions, or for half a sphere of them.
    sparse = len(directions) < 60 or np.linalg.norm(directions.mean(0)) > 0.25
    eddy = _Eddy(
        in_file=files.DWI,
        in_mask=files.MASK,
        in_index=files.INDEX,
        in_acqp=files.ACQP,
        in_bval=files.BVAL,
        in_bvec=files.BVEC,
        out_base=files.EDDY,
        slm="linear" if sparse else "none",
        repol=True,
        is_shelled=True,
        initrand=True,
    )
    if staged.has_field:
        eddy.inputs.in_topup_fieldcoef = f"{files.TOPUP}_fieldcoef.nii.gz"
        eddy.inputs.in_topup_movpar = f"{files.TOPUP}_movpar.txt"
    return eddy


def _run(interface: Any, program: Path, threads: int) -> None:
    home = os.environ.get("FSLDIR") or str(program.resolve().parents[1])
    interface.inputs.environ.update({"FSLDIR": home, "OMP_NUM_THREADS": str(threads)})
    interface._cmd, interface.terminal_output = shlex.quote(str(program)), "allatonce"
    if threads > 1 and _takes_threads(program):
        interface.inputs.args = f"--nthr={threads}"
    runtime = interface.run(ignore_exception=True).runtime
    output = f"{runtime.get('stdout') or ''}\n{runtime.get('stderr') or ''}"
    Path(f"{program.name}.log").write_text(f"{interface.cmdline}\n{output}", encoding="utf-8")
    if runtime.get("returncode") or runtime.get("traceback"):
        last_words = " ".join((output.strip() or runtime.traceback).split())[-300:]
        raise DataError(f"FSL's {program.name} failed ({last_words})")


def _takes_threads(program: Path) -> bool:
    """Newer builds use one thread unless given `--nthr`, and older ones refuse it."""
    usage = subprocess.run([program, "--help"], capture_output=True, check=False)
    return b"--nthr" in usage.stdout + usage.stderr


def _first(folder: Path, names: list[str]) -> Path | None:
    return next((folder.absolute() / n for n in names if shutil.which(folder.absolute() / n)), None)
