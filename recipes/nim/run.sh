#!/usr/bin/env bash
task=nim
source "$(dirname "${BASH_SOURCE[0]}")/../stages.sh"
