#!/usr/bin/env bash
task=wordle
source "$(dirname "${BASH_SOURCE[0]}")/../stages.sh"

# Only `tiny` gets this far.
printf '\nThe control: the same policy with scrambled feedback. The blind ceiling is 0.25.\n'
agentrl eval "${rl[@]}" model.path="$dir/rl/model" env.options.scramble_feedback=true
