#!/usr/bin/env bash
task=gaia2
source "$(dirname "${BASH_SOURCE[0]}")/../stages.sh"
