#!/bin/sh
# The published ablation, and what that work left open: more negatives, a projection of the idiom's text, other alignments.
# Run it again to resume: it reuses finished runs, and fails on one whose data, backbone, flags or source differ.
# Flags go to every run.
# RUNS is the output directory, and GPUS_PER_RUN=N trains runs in parallel; the rest is as for train_*.sh.
set -eu
ROOT=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)
. "$ROOT/scripts/find_python.sh"

tiankong sweep --plan - --output_dir "${RUNS:-runs/experiments}" --gpus_per_run "${GPUS_PER_RUN:-0}" \
  -- sh "$ROOT/train_{model}.sh" '{flags}' "$@" <<END
1-own-negatives-no-blocks  model=CoM    projection_layers=0 negatives=sample
2-no-blocks                model=CoM    projection_layers=0
3-published                model=CoM
4-table-negatives          model=CoM    negatives=table
5-projection-reads         model=CoM    projection_reads=both
6-tc-tk                    model=CoMEK
7-tk                       model=CoMEK  blank_idiom_weight=0 projection_layers=0
8-tc-tk-ck                 model=CoMEK  idiom_explanation_weight=1
END
