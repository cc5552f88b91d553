# Sourced by each task's run.sh, with $task set.
# Usage: run.sh RECIPE [key=value ...]
# `tiny` goes from a random model through SFT to RL. It writes under $RUN_DIR, takes its seed from
# $SEED, and gives the overrides to its RL stage.
set -euo pipefail

recipes=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
if [[ -z ${PYTHON:-} ]]; then
  PYTHON=python3
  if [[ -z ${VIRTUAL_ENV:-} && -x $recipes/../.venv/bin/python ]]; then
    PYTHON=$recipes/../.venv/bin/python
  fi
fi
agentrl() { "$PYTHON" -m agentrl "$@"; }

if [[ $# -eq 0 ]]; then
  echo "Usage: $0 RECIPE [key=value ...], where RECIPE is one of:" >&2
  basename -s .yaml "$recipes/$task"/*.yaml | grep -v -- '-sft$' >&2
  exit 2
elif [[ $1 == aime* ]]; then
  agentrl eval "$task/$1" "${@:2}"
  exit
elif [[ $1 != tiny ]]; then
  agentrl train "$task/$1" "${@:2}"
  exit
fi

seed=${SEED:-0}
dir=${RUN_DIR:-runs/$task-tiny}
if [[ ! -f $dir/random/tokenizer.json ]]; then
  "$PYTHON" -m agentrl_recipes.tiny_model "$task" "$dir/random" "$seed"
fi
agentrl sft "$task/tiny-sft" run.seed="$seed" run.dir="$dir/sft" model.path="$dir/random"
rl=("$task/tiny" run.seed="$seed" "${@:2}" run.dir="$dir/rl")
agentrl train "${rl[@]}" model.path="$dir/sft/model"
