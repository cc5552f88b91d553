"""Check and measure one GPU or NPU, offline, in under 8 minutes.

It needs torch, transformers and pyarrow. All else comes from `make device-wheels`, unless AgentRL
is installed. Each part runs in a process of its own, so a crash or a hang loses only that part.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).parents[2]
# Each part's share of the time, in seconds of the 480. One may take half of the later ones' shares.
PARTS = {
    "kernels": 50,
    "learning": 130,
    "trainer": 60,
    "transformers": 50,
    "engine": 40,
    "memory": 45,
    "experts": 55,
    "sync": 50,
}
_SOURCES = ("agentrl", "agents", "envs", "recipes", "pyproject.toml", "README.md", "LICENSE")


def install(wheels: Path, scratch: Path) -> Path:
    """Into a folder, so that the machine's own packages stay as they are."""
    machine = f"DEVICE_PYTHON=3.{sys.version_info.minor} DEVICE_ARCH={os.uname().machine}"
    remedy = f"Collect them with: make device-wheels {machine}"
    if not any(wheels.glob("*.whl")):
        sys.exit(f"There are no wheels in {wheels}. {remedy}")
    source, target = scratch / "source", scratch / "packages"
    source.mkdir()
    for name in _SOURCES:  # a build writes beside its sources
        (shutil.copytree if (CHECKOUT / name).is_dir() else shutil.copy)(
            CHECKOUT / name, source / name
        )
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    offline = ["--no-index", "--no-deps", "--no-compile", "--find-links", str(wheels)]
    wanted = ["--requirement", str(CHECKOUT / "requirements/device.txt"), str(source)]
    done = subprocess.run(
        [*pip, *offline, "--target", str(target), *wanted], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{done.stderr[-2000:]}\nThe wheels in {wheels} did not install. {remedy}")
    return target


def run_part(name: str, size: str, scratch: Path, path: str, seconds: float) -> dict[str, Any]:
    figures, log, started = scratch / f"{name}.json", scratch / f"{name}.log", time.monotonic()
    command = [sys.executable, "-m", "benchmarks.device.part", name, size, str(scratch)]
    variables = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
    with log.open("w") as output:
        try:
            code = subprocess.run(
                command, cwd=scratch, env=variables, stdout=output, stderr=output, timeout=seconds
            ).returncode
            error = f"It ended with code {code}." if code else None
        except subprocess.TimeoutExpired:
            error = f"It was stopped after {seconds:.0f} s. --minutes allows more."
    seconds = round(time.monotonic() - started, 1)
    result: dict[str, Any] = {"passed": error is None, "seconds": seconds}
    result |= json.loads(figures.read_text()) if figures.exists() else {}
    if error is not None:
        result |= {"error": error, "log": log.read_text(errors="replace").splitlines()[-30:]}
    return result


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device", description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path("runs/device.json"), help="for the figures"
    )
    parser.add_argument("--part", action="append", choices=PARTS, help="by default, all")
    parser.add_argument("--size", choices=["small", "full"], help="by default, small on a CPU")
    parser.add_argument("--minutes", type=int, metavar="N", default=8, help="for all parts; 8")
    parser.add_argument("--wheels", type=Path, help="by default .wheels, unless installed")
    args, started = parser.parse_args(), time.monotonic()
    if args.minutes < 1:
        parser.error("--minutes: give 1 or more")
    shares = {name: share for name, share in PARTS.items() if name in (args.part or PARTS)}
    seconds_for_a_share = 0.98 * 60 * args.minutes / sum(shares.values())
    results: dict[str, Any] = {}

    def report() -> None:
        args.out.write_text(json.dumps(results, indent=2) + "\n")

    try:
        args.out.parent.mkdir(parents=True, exist_ok=True)
        report()
    except OSError as error:
        parser.error(f"--out: {error}")
    with tempfile.TemporaryDirectory(prefix="agentrl-device-") as folder:
        scratch, later = Path(folder), sum(shares.values())
        deadline = started + later * seconds_for_a_share
        path = [str(CHECKOUT), *filter(None, [os.environ.get("PYTHONPATH")])]
        if args.wheels or find_spec("agentrl_envs") is None:
            path.insert(0, str(install((args.wheels or CHECKOUT / ".wheels").resolve(), scratch)))
        for name, share in shares.items():
            later -= share
            seconds = max(deadline - later / 2 * seconds_for_a_share - time.monotonic(), 1)
            results[name] = run_part(name, args.size or "", scratch, os.pathsep.join(path), seconds)
            report()
            print(f"{name}: {json.dumps(results[name], indent=2)}", flush=True)
    failed = [name for name, result in results.items() if not result["passed"]]
    print(f"{len(results) - len(failed)} of {len(results)} parts passed. See {args.out}.")
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
