"""Give the installed torch_npu empty libraries in place of CANN's, so that it loads without them.

For tests alone: it then finds no device. Its libraries look for others in their own folder first.
"""

import re
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path


def package_folder(name: str) -> Path:
    spec = find_spec(name)  # an import would load the libraries
    assert spec is not None and spec.origin is not None, f"{name} is not installed"
    return Path(spec.origin).parent


def unresolved(libraries: list[Path], search_path: Path) -> tuple[set[str], set[str]]:
    """The libraries, and the symbols, that the loader does not find."""
    command = ["env", f"LD_LIBRARY_PATH={search_path}", "ldd", "-r", *map(str, libraries)]
    report = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return (
        set(re.findall(r"(\S+) => not found", report.stdout)),
        set(re.findall(r"undefined symbol: (?!_?Py)(\w+)", report.stdout)),
    )


def main() -> None:
    if "+cpu" not in version("torch"):
        sys.exit("torch-npu needs the CPU build of torch in .venv: see docs/development.md.")
    folder = package_folder("torch_npu")
    own = [*folder.glob("_C*.so"), folder / "lib/libtorch_npu.so"]
    libraries, symbols = unresolved(own, package_folder("torch") / "lib")
    # To CANN's callers, 0 is success where they expect a code, and null where a pointer.
    source = "".join(f"void *{symbol}(void) {{ return 0; }}\n" for symbol in sorted(symbols))
    for name in libraries:
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", str(folder / "lib" / name)]
        subprocess.run(command, input=source, text=True, check=True)
    subprocess.run([sys.executable, "-c", "import torch, torch_npu"], check=True)


if __name__ == "__main__":
    main()
