#!/usr/bin/env bash
task=errand
source "$(dirname "${BASH_SOURCE[0]}")/../stages.sh"
