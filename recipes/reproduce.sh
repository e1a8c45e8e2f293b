#!/bin/sh
# The data-size sweep and the ablation of Zehong-Ma/ChID-CL, with its settings; prints our accuracy beside theirs.
# Run it again to resume: it reuses finished runs, and fails on one whose data, backbone, flags or source differ.
# Flags go to every run.
# SIZES selects the sizes, RUNS is the output directory, and GPUS_PER_RUN=N trains runs in parallel.
# The rest of the environment is as for train_*.sh.
set -eu
ROOT=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)
. "$ROOT/scripts/find_python.sh"
RUNS=${RUNS:-runs/reproduce}
SIZES=${SIZES:-10k 50k 100k 500k}

# run                 size  model     published dev, test  flags
PLAN='
baseline-10k          10k   baseline  65.29  65.00  max_train_samples=10000
CoM-10k-sample-plain  10k   CoM       44.77  44.78  max_train_samples=10000 projection_layers=0 negatives=sample
CoM-10k-batch-plain   10k   CoM       47.80  47.61  max_train_samples=10000 projection_layers=0
CoM-10k               10k   CoM       57.09  57.02  max_train_samples=10000
CoMEK-10k             10k   CoMEK     63.98  64.10  max_train_samples=10000
baseline-50k          50k   baseline  72.12  72.02  max_train_samples=50000
CoM-50k               50k   CoM       72.06  72.08  max_train_samples=50000
CoMEK-50k             50k   CoMEK     73.72  73.59  max_train_samples=50000
baseline-100k         100k  baseline  74.50  74.50  max_train_samples=100000 batch_size=52
CoM-100k              100k  CoM       75.84  76.02  max_train_samples=100000
CoMEK-100k            100k  CoMEK     76.81  76.74  max_train_samples=100000
baseline-500k         500k  baseline  80.69  80.68
CoM-500k              500k  CoM       83.12  83.10
CoMEK-500k            500k  CoMEK     82.93  83.14
'
# Prints the table from a run's name, published dev accuracy and published test accuracy, for each run.
PRINT_TABLE='
import json, sys
from itertools import batched
from pathlib import Path
from tiankong.artifacts.migrations import read_train_example_count

rows = []
for name, dev, test in batched(sys.argv[2:], 3):
    directory = Path(sys.argv[1], name)
    metrics = json.loads((directory / "metrics.json").read_bytes())
    scores = {"dev": metrics["dev"], **metrics["test"]}
    passage_count = read_train_example_count(directory)
    row = {"run": name, "passages": f"{passage_count:,}", "published dev / test": f"{dev} / {test}"}
    rows.append(row | {split: format(score["accuracy"], ".2f") for split, score in scores.items()})
header = {key: key for row in rows for key in row}
widths = {key: max(len(row.get(key, "")) for row in [header, *rows]) for key in header}
for row in [header, *rows]:
    print(*(row.get(key, "").ljust(width) for key, width in widths.items()), sep="  ")
print("Published: hfl/chinese-roberta-wwm-ext on ChID.")
'

selected_runs='' published_scores=''
while read -r name size model dev test flags; do
  case " $SIZES " in *" ${size:-none} "*) ;; *) continue ;; esac
  selected_runs="$selected_runs$name model=$model $flags
"
  published_scores="$published_scores $name $dev $test"
done <<END
$PLAN
END
tiankong sweep --plan - --output_dir "$RUNS" --gpus_per_run "${GPUS_PER_RUN:-0}" \
  -- sh "$ROOT/train_{model}.sh" '{flags}' "$@" >/dev/null <<END
$selected_runs
END
# shellcheck disable=SC2086
run_python -c "$PRINT_TABLE" "$RUNS" $published_scores
