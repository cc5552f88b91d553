#!/usr/bin/env bash
task=search
source "$(dirname "${BASH_SOURCE[0]}")/../stages.sh"
