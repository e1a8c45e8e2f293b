#!/bin/sh
# From raw policies to the three models that `tiankong audit` takes:  sh recipes/train_privacy.sh policies.jsonl
# The policies are plain text, or JSON Lines with a "text" field; without any, pretraining is left out. Flags after
# them go to every run. ComBERT's labeled files (non-commercial) are downloaded into DATA_DIR/privacy if missing.
# Run it again to resume; it stops at a run whose policies, backbone, flags or source differ.
# RUNS is the output directory; MODEL, NPROC and the rest are as for train_*.sh.
set -eu
ROOT=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)
. "$ROOT/scripts/find_python.sh"
RUNS=${RUNS:-runs/privacy} DATA_DIR=${DATA_DIR:-$ROOT/data} BACKBONE=${MODEL:-hfl/chinese-roberta-wwm-ext}
DATA=$DATA_DIR/privacy

train() {
  task=$1
  shift
  tiankong train "$task" \
    --reuse_finished \
    --nproc "${NPROC:-auto}" \
    --model_name_or_path "$BACKBONE" \
    --output_dir "$RUNS/$task" \
    --seed 42 \
    "$@" >/dev/null
}
tiankong download --only privacy --data_dir "$DATA_DIR" >/dev/null
case ${1:--} in
  -*) ;;
  *)
    train mlm --train_file "$@"
    BACKBONE=$RUNS/mlm
    while [ $# -gt 0 ] && [ "${1#-}" = "$1" ]; do shift; done
    ;;
esac
train tag --train_file "$DATA/spans_train.csv" --validation_file "$DATA/spans_dev.csv" "$@"
train classify --train_file "$DATA/clauses_train.csv" --validation_file "$DATA/clauses_dev.csv" "$@"
train qa --train_file "$DATA/qa_train.csv" --validation_file "$DATA/qa_dev.csv" "$@"

for task in tag classify qa; do tiankong report "$RUNS/$task"; done
echo "Next: tiankong audit POLICY --tagger $RUNS/tag --classifier $RUNS/classify --reader $RUNS/qa"
