#!/usr/bin/env bash
task=math
source "$(dirname "${BASH_SOURCE[0]}")/../stages.sh"
