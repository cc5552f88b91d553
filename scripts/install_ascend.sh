#!/usr/bin/env bash
# Make .venv for the trainer and .venv-vllm for vLLM-Ascend, for CANN 9.1.0. See docs/ascend.md.
set -euo pipefail
cd "$(dirname "$0")/.."

PYTHON=${PYTHON:-python3}
TORCH_INDEX=${TORCH_INDEX:-https://download.pytorch.org/whl/cpu}
ASCEND_INDEX=${ASCEND_INDEX:-https://mirrors.huaweicloud.com/ascend/repos/pypi}
VLLM_PYTHON=${VLLM_PYTHON:-}
CONTAINER="Use vLLM-Ascend's container, and name its Python in VLLM_PYTHON: see docs/ascend.md."

fail() {
  echo "Error: $*" >&2
  exit 2
}

holds() {
  "$PYTHON" -c "import platform, sys; sys.exit(not ($1))"
}

# pip would leave another build's packages in place, and they break this one.
require_ours() {
  [[ ! -e $1 || -e $1/for-ascend ]] || fail "$1 was not made for Ascend. Delete or move it."
}

create() {
  mkdir -p "$1"
  touch "$1/for-ascend"
  rm -f "$1/installed"
  "$PYTHON" -m venv "$1"
}

install() {
  "$1/bin/python" -m pip install --extra-index-url "$TORCH_INDEX" "${@:2}" ||
    fail "pip could not fill $1. For a mirror, set TORCH_INDEX and ASCEND_INDEX, and run this again."
}

install_trainer() {
  create .venv
  grep -v '^torch==' constraints.txt >.venv/constraints.txt
  install .venv --constraint .venv/constraints.txt --requirement requirements/ascend.txt \
    --editable '.[dev]'
  touch .venv/installed # or `make` would put its own torch there
}

# In the order of vLLM-Ascend's own image. One call would not resolve: triton-ascend pins NumPy 1,
# and vLLM's OpenCV asks for 2.
install_engine() {
  create .venv-vllm
  # Without the override it builds as 0.23.0+empty, which pip rejects. Without cargo it leaves out
  # a Rust front end that is not used.
  VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=0.23.0 CARGO=false \
    install .venv-vllm --requirement requirements/vllm-ascend.txt
  install .venv-vllm --extra-index-url "$ASCEND_INDEX" --only-binary vllm-ascend vllm-ascend==0.23.0
  # Both write the folder `triton`, and triton-ascend must be the last to.
  .venv-vllm/bin/python -m pip uninstall --yes triton triton-ascend
  install .venv-vllm --extra-index-url "$ASCEND_INDEX" triton-ascend==3.2.2
  touch .venv-vllm/installed
}

holds 'sys.platform == "linux" and (3, 11) <= sys.version_info < (3, 13)' ||
  fail "Ascend needs Linux and Python 3.11 or 3.12: make ascend PYTHON=python3.11"
require_ours .venv
if [[ -z $VLLM_PYTHON ]]; then
  holds '[int(n or 0) for n in platform.libc_ver()[1].split(".")] >= [2, 34]' ||
    fail "vLLM-Ascend's wheel needs glibc 2.34 or newer. $CONTAINER"
  command -v "${CXX:-c++}" >/dev/null || fail "One of vLLM-Ascend's dependencies needs g++ to build."
  require_ours .venv-vllm
fi

install_trainer
if [[ -z $VLLM_PYTHON ]]; then
  install_engine
else
  echo "vLLM-Ascend was not installed: the recipes take it from VLLM_PYTHON, $VLLM_PYTHON."
fi

cat <<'END'

Installed. In each new shell:
  source /usr/local/Ascend/ascend-toolkit/set_env.sh
  source /usr/local/Ascend/nnal/atb/set_env.sh
  source .venv/bin/activate
Then check the machine:
  agentrl doctor wordle/qwen3-1.7b
END
