#!/usr/bin/env bash
# Usage: run.sh quickstart|tiny [key=value ...]
# `tiny` writes under $RUN_DIR and takes its seed from $SEED; overrides reach its RL stage.
set -euo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
if [[ -z ${PYTHON:-} ]]; then
  PYTHON=python3
  if [[ -z ${VIRTUAL_ENV:-} && -x $here/../../.venv/bin/python ]]; then
    PYTHON=$here/../../.venv/bin/python
  fi
fi
agentrl() { "$PYTHON" -m agentrl "$@"; }

case ${1:-} in
  quickstart)
    agentrl train wordle/quickstart "${@:2}"
    ;;
  tiny)
    seed=${SEED:-0}
    dir=${RUN_DIR:-runs/wordle-tiny}
    [[ -f $dir/random/tokenizer.json ]] || "$PYTHON" "$here/tiny_model.py" "$dir/random" "$seed"
    agentrl sft wordle/tiny-sft run.seed="$seed" run.dir="$dir/sft" model.path="$dir/random"
    rl=(wordle/tiny run.seed="$seed" "${@:2}" run.dir="$dir/rl")
    agentrl train "${rl[@]}" model.path="$dir/sft/model"
    printf '\nThe control: the same policy with scrambled feedback. The blind ceiling is 0.25.\n'
    agentrl eval "${rl[@]}" model.path="$dir/rl/model" env.options.scramble_feedback=true
    ;;
  *)
    echo "Usage: $0 quickstart|tiny [key=value ...]" >&2
    exit 2
    ;;
esac
