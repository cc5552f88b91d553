"""Make the running Python's environment serve vLLM on an x86-64 CPU, for tests and debugging.

The official wheel has no CPU kernels, and the stock build needs a recent gcc and a git clone. So
this installs the wheel, and compiles the few kernels that attention needs from the sdist.
Those of Qwen3.5's linear layers are replaced with plain torch.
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
# vLLM's own take only bf16, and are built only for AVX-512.
DELTA_RULE = """
from itertools import pairwise

import torch
import torch.nn.functional as F


def fused_gdn_gating_cpu(A_log, a, b, dt_bias):
    return (-A_log.exp() * F.softplus(a.float() + dt_bias))[None], b.float().sigmoid()[None]


def chunk_gated_delta_rule_cpu(query, key, value, g, beta, initial_state, cu_seqlens, **_):
    def unit(x):
        x = x[0].float().repeat_interleave(value.shape[2] // x.shape[2], dim=1)
        return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()

    query, key = unit(query) * query.shape[-1] ** -0.5, unit(key)
    out, states = torch.empty_like(value), initial_state.to(torch.float32, copy=True)
    for state, span in zip(states, pairwise(cu_seqlens.tolist())):
        for t in range(*span):
            state *= g[0, t, :, None, None].exp()
            error = value[0, t, :, None] - key[t, :, None] @ state
            state += key[t, :, :, None] * error * beta[0, t, :, None, None]
            out[0, t] = (query[t, :, None] @ state)[:, 0]
    return out, states


def fused_sigmoid_gating_delta_rule_update_cpu(
    A_log, dt_bias, q, k, v, a, b, initial_state_source, initial_state_indices, cu_seqlens, **_
):
    gates = fused_gdn_gating_cpu(A_log, a, b, dt_bias)
    before = initial_state_source[initial_state_indices]
    out, after = chunk_gated_delta_rule_cpu(q, k, v, *gates, before, cu_seqlens)
    initial_state_source[initial_state_indices] = after.to(before.dtype)
    return out.transpose(0, 1)
"""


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


def serve_linear_attention(vllm: Path) -> None:
    (vllm / "plain_delta_rule.py").write_text(DELTA_RULE)
    layer = vllm / "model_executor/layers/mamba/ops/cpu/gdn_attention.py"
    edit(layer, r"import vllm\._custom_ops", "import vllm.plain_delta_rule")
    edit(layer, r"assert mixed_qkv\.dtype == torch\.bfloat16.*", "")
    # This build has no AMX kernels, whatever the processor has.
    no_amx = r"torch.cpu._is_amx_tile_supported = lambda: False\n\g<0>"
    edit(vllm / "platforms/cpu.py", r"logger = init_logger", no_amx)
    # Their prefix cache copies states with Triton, and prefills in chunks. After each but the last,
    # vLLM takes back a seeded draw in a way that a CPU's generator lacks.
    edit(
        vllm / "v1/worker/mamba_utils.py",
        r"batch_memcpy_kernel\[grid\].*",
        "import ctypes; "
        "list(map(ctypes.memmove, dst_ptrs.tolist(), src_ptrs.tolist(), sizes.tolist()))",
    )
    edit(
        vllm / "v1/worker/gpu_model_runner.py",
        r"(if gen is not None):(\s+)gen\.set_offset.*",
        r"\1 and not self.requests[self.input_batch.req_ids[i]].output_token_ids:"
        r"\2gen.manual_seed(gen.initial_seed())",
    )


def spare_the_cores(vllm: Path) -> None:
    # Each spawned process imports vLLM again. With this, one may ask for a fork, as on CUDA.
    method = r'\[("VLLM_WORKER_MULTIPROC_METHOD")\] = ("spawn")'
    edit(vllm / "platforms/cpu.py", method, r".setdefault(\1, \2)")
    # It looks at a new model class in yet another process, only to keep CUDA uninitialized.
    edit(vllm / "model_executor/models/registry.py", r"= _run_in_subprocess", "= (lambda f: f())")
    # A process that waits for another spins for a second first, on a core that the other needs.
    queue = vllm / "distributed/device_communicators/shm_broadcast.py"
    edit(queue, r"busy_loop_s: float = 1,", "busy_loop_s: float = 0.001,")
    # It then sleeps until a ping, which is dropped if it follows another too closely.
    edit(queue, r"poll\(timeout=timeout_ms\)", "poll(timeout=min(timeout_ms or 50, 50))")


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
    serve_linear_attention(site / "vllm")
    spare_the_cores(site / "vllm")
    # The experts' plain path builds a layer in mid-forward, which vLLM itself forbids.
    experts = site / "vllm/model_executor/layers/fused_moe/cpu_fused_moe.py"
    edit(experts, r"SiluAndMul\(compile_native=False\)", "SiluAndMul")
    # It also routes by itself, past the router that reports the chosen experts on a GPU.
    edit(
        experts,
        r"return self\.forward_method\(",
        r"(layer.router.capture_fn or id)(topk_ids); \g<0>",
    )
    # PyPI's torchvision cannot load its operators beside a CPU's torch, and vLLM uses none of them.
    (site / "torchvision/_meta_registrations.py").write_text("")
    # vLLM chooses its platform by its own version.
    edit(site / f"vllm-{VERSION}.dist-info/METADATA", r"\nVersion: .*", f"\nVersion: {VERSION}+cpu")


if __name__ == "__main__":
    main()
