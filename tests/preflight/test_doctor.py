"""Broken installations, as made-up packages. tests/npu/test_loading.py has the real torch_npu."""

import os
import subprocess
import sys
import venv

import pytest

from agentrl import RunError
from agentrl.config.engine import EngineConfig
from agentrl.preflight.doctor.api import doctor
from agentrl.preflight.doctor.installation import engines_python
from agentrl.preflight.doctor.versions import check_engine

ABORT = "import os, sys; print('terminate called', file=sys.stderr, flush=True); os.abort()"
NO_CANN = "raise ImportError('libhccl.so: cannot open shared object file')"
ATB = "torch_npu/op_plugin/atb/_atb_ops.py"
TRITON = "# Ascend's"


def torch(version, cuda=None):
    return version, {"torch.py": f"class version: cuda = {cuda!r}"}


def torch_npu(version, cann="9.1.0", chip=222, npus=8, **files):
    module = f"""
class npu:
    class utils:
        get_cann_version = lambda: {cann!r}
    device_count, get_soc_version = lambda: {npus}, lambda: {chip}
"""
    fine = {"torch_npu/__init__.py": module, ATB: "_register_atb_extensions = lambda: None"}
    return version, fine | files


def loading(code):
    return {"torch_npu/__init__.py": code}


ENGINE = {
    "vllm": ("0.23.0+empty", {}),
    "vllm_ascend": ("0.23.0", {"vllm_ascend/_build_info.py": "__device_type__ = 'A2'"}),
    "torch": torch("2.10.0+cpu"),
    "torch_npu": torch_npu("2.10.0.post4"),
    "decorator": ("5.0", {}),
    "scipy": ("1.13", {}),
    "triton": ("3.2.0", {}),  # triton-ascend depends on it, and writes over it
    "triton_ascend": ("3.2.2", {"triton/__init__.py": TRITON}),
}


def install(folder, packages):
    for name, (version, files) in packages.items():
        pins = ["triton-ascend==3.2.2", "torch==2.10.0"] if name == "vllm_ascend" else []
        about = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {p}" for p in pins)]
        record = [f"{path},,{len(text)}" for path, text in files.items()]
        info = f"{name}-{version}.dist-info"
        files = files | {f"{info}/METADATA": "\n".join(about), f"{info}/RECORD": "\n".join(record)}
        for path, text in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text)


@pytest.fixture
def engine(tmp_path, monkeypatch):
    """Checks a Python that has ENGINE's packages, with these changes and other files."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    venv.create(tmp_path / "engine", symlinks=True)
    (packages,) = tmp_path.glob("engine/lib/*/site-packages")
    (packages / "left_over-1.dist-info").mkdir()

    def check(files=(), **changes):
        install(packages, {name: what for name, what in (ENGINE | changes).items() if what})
        for path, text in files:
            (packages / path).write_text(text)
        config = EngineConfig(kind="vllm", python="engine/bin/python")
        return check_engine(engines_python(config), on_ascend=True)

    return check


def test_an_engine_that_fits(engine):
    passed, text = engine()
    assert passed and "vllm-ascend 0.23.0" in text and "CANN 9.1.0" in text


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"vllm": None}, "VLLM_VERSION_OVERRIDE=0.23.0"),
        ({"vllm_ascend": None}, "has no vllm-ascend"),
        ({"vllm_ascend": ("0.24.0", ENGINE["vllm_ascend"][1])}, "of one release"),
        ({"torch": torch("2.10.0", "12.8")}, "needs the CPU build"),
        ({"decorator": None}, "CANN needs decorator in engine.python"),
        ({"triton_ascend": None}, "needs triton-ascend==3.2.2, and engine.python has none"),
        ({"triton_ascend": ("3.2.0", ENGINE["triton_ascend"][1])}, "Huawei's indexes"),
        ({"triton_ascend": ("3.2.2", {"triton/__init__.py": "import amd"})}, "may be mixed"),
        ({"files": [("triton/__init__.py", "# The stock one")]}, "Uninstall both"),
        ({"files": [(ATB, "raise OSError('libatb.so')")]}, "nnal/atb/set_env.sh"),
        ({"torch_npu": torch_npu("2.10.0", chip=253)}, "is an A3. Use vLLM-Ascend's container"),
        ({"torch_npu": torch_npu("2.10.0", cann="8.3.RC1")}, "CANN 8.3.RC1. Install 9.1.0"),
        ({"torch_npu": torch_npu("2.10.0", **loading(NO_CANN))}, "ascend-toolkit/set_env.sh"),
        ({"torch_npu": torch_npu("2.10.0", **loading(ABORT))}, "signal (Aborted)"),
    ],
)
def test_each_fault_of_the_engine_is_named_alone(engine, changes, said):
    passed, text = engine(**changes)
    assert not passed and said in text and text.count("\n    - ") == 1


def test_an_old_glibc_is_sent_to_the_container(engine):
    old = "import platform; platform.libc_ver = lambda: ('glibc', '2.28')"
    passed, text = engine([("old.pth", old)], vllm_ascend=None)
    assert not passed and "needs glibc 2.34, and here is 2.28" in text and "container" in text


@pytest.mark.parametrize("python", ["/no/such/python", "false", "true"])
def test_an_engine_that_is_no_python(python):
    found = engines_python(EngineConfig(kind="vllm", python=python))
    passed, text = check_engine(found, on_ascend=False)
    assert not passed and "engine.python does not run" in text


def test_a_trainer_that_aborts_gives_a_message(tmp_path):
    install(
        tmp_path,
        {"torch": torch("2.13.0", "13.0"), "torch_npu": torch_npu("2.13.0", **loading(ABORT))},
    )
    result = subprocess.run(
        [sys.executable, "-m", "agentrl", "doctor"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and "Traceback" not in result.stderr
    for part in ("needs the CPU build", "make ascend", "cannot load torch-npu", "terminate called"):
        assert part in result.stdout


@pytest.mark.parametrize(
    ("pair", "said"),
    [
        (("2.13.0+cpu", torch_npu("2.12.0")), "of one release"),
        (("2.13.0+cpu", torch_npu("2.13.0")), "the one for CANN 9.1.0 is 2.12.0"),
        (("2.12.0+cpu", torch_npu("2.12.0", npus=0)), "finds no NPU"),
    ],
)
def test_each_fault_of_the_trainer_is_named(tmp_path, monkeypatch, capsys, pair, said):
    install(tmp_path, {"torch": torch(pair[0]), "torch_npu": pair[1]})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(
        "agentrl.preflight.doctor.api.run_interruptibly", lambda checks: checks.close()
    )
    with pytest.raises(RunError, match="1 of the checks failed"):
        doctor(None, {})
    assert said in capsys.readouterr().out


def test_a_kernel_that_aborts_gives_a_message(tmp_path, monkeypatch, capsys):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if 'agentrl.preflight.doctor.kernel_probe' in sys.orig_argv:\n"
        "    from agentrl.model.kernels import cpu\n"
        "    cpu.rms_norm = lambda *_: os.abort()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RunError, match="1 of the checks failed"):
        doctor(None, {})
    said = capsys.readouterr().out
    assert "ok    attention in fp32" in said and "did not finish" in said and "Aborted" in said
