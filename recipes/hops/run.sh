#!/usr/bin/env bash
task=hops
source "$(dirname "${BASH_SOURCE[0]}")/../stages.sh"
