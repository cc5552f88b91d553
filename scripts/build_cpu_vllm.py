"""Make the running Python's environment serve vLLM on an x86-64 CPU, for tests and debugging.

The official wheel has no CPU kernels, and the stock build needs a recent gcc and a git clone. So
this installs the wheel, and compiles the few kernels that a dense fp32 model needs from the sdist.
"""

import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution
from os import cpu_count, environ
from pathlib import Path

VERSION = "0.23.0"
SOURCES = "cpu_attn torch_bindings utils spec_decode_utils activation layernorm pos_encoding"
OPERATORS_LEFT_OUT = (
    "dynamic_4bit_int_moe mla_decode_kvcache chunk_gated_delta_rule_cpu "
    "fused_sigmoid_gating_delta_rule_update_cpu fused_gdn_gating_cpu"
)
HEAD_SIZES = [64, 128]
# vLLM imports one of these, by what the processor can do. AVX2 code runs on all of them.
MODULE_NAMES = ("_C", "_C_AVX2", "_C_AVX512")
FLAGS = (
    "-std=gnu++20 -O2 -fPIC -fopenmp -mavx2 -mf16c -w "
    "-DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED -DPy_LIMITED_API=3"
)


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


def edit(file: Path, pattern: str, replacement: str) -> None:
    text, count = re.subn(pattern, replacement, file.read_text(), count=1)
    if not count:
        sys.exit(f"{file.name} is not as in vLLM {VERSION}: nothing matches {pattern}")
    file.write_text(text)


def download_sources(folder: Path) -> Path:
    # Not with pip, which would build the sdist to read its metadata.
    index = ["--index-url", environ["PIP_INDEX_URL"]] if "PIP_INDEX_URL" in environ else []
    download = ["--no-binary", "--download", str(folder), *index]
    run(sys.executable, "-m", "unearth", f"vllm=={VERSION}", *download)
    shutil.unpack_archive(next(folder.glob("vllm*.tar.gz")), folder, filter="data")
    return folder / f"vllm-{VERSION}" / "csrc"


def trim(cpu: Path) -> None:
    bindings, dispatch = cpu / "torch_bindings.cpp", cpu / "generate_cpu_attn_dispatch.py"
    edit(bindings, r"(// Quantization\n)#if .*\\\n.*", r"\1#if 0")  # oneDNN
    for operator in OPERATORS_LEFT_OUT.split():
        edit(bindings, rf'ops\.impl\("{operator}",[^;]*;', "")
    edit(dispatch, r"HEAD_DIMS_32 = .*", f"HEAD_DIMS_32 = {HEAD_SIZES}")
    edit(dispatch, r"HEAD_DIMS_16 = .*", "HEAD_DIMS_16 = []")
    run(sys.executable, dispatch)


def compile_kernels(csrc: Path, torch: Path) -> Path:
    compiler, library = environ.get("CXX", "g++"), csrc / "kernels.so"
    api = torch / "include/torch/csrc/api/include"
    includes = [
        f"-I{path}" for path in (csrc, torch / "include", api, sysconfig.get_path("include"))
    ]

    def compile_one(name: str) -> Path:
        source = csrc / "cpu" / f"{name}.cpp"
        run(compiler, *FLAGS.split(), *includes, "-c", source, "-o", source.with_suffix(".o"))
        return source.with_suffix(".o")

    with ThreadPoolExecutor(cpu_count()) as pool:
        objects = list(pool.map(compile_one, SOURCES.split()))
    linked = [f"-L{torch}/lib", "-ltorch", "-ltorch_cpu", "-lc10", f"-Wl,-rpath,{torch}/lib"]
    run(compiler, "-shared", "-fopenmp", *objects, *linked, "-o", library)
    return library


def main() -> None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        sys.exit("This build of vLLM needs Linux on x86-64.")
    pip = [sys.executable, "-m", "pip", "install", "--quiet"]
    # Without the CUDA packages that both ask for.
    run(*pip, "--no-deps", "--force-reinstall", f"vllm=={VERSION}", "xgrammar==0.2.9")
    site = Path(str(distribution("vllm").locate_file("")))
    for cuda_library in (site / "vllm").rglob("*.so"):
        if cuda_library.name != "spinloop.abi3.so":
            cuda_library.unlink()
    with tempfile.TemporaryDirectory() as folder:
        csrc = download_sources(Path(folder))
        trim(csrc / "cpu")
        library = compile_kernels(csrc, site / "torch")
        for name in MODULE_NAMES:
            shutil.copy(library, site / "vllm" / f"{name}.abi3.so")
    # vLLM chooses its platform by its own version.
    edit(site / f"vllm-{VERSION}.dist-info/METADATA", r"\nVersion: .*", f"\nVersion: {VERSION}+cpu")


if __name__ == "__main__":
    main()
