#!/bin/sh
# A demonstration of `tiankong audit`: trains on the model-written sample and audits its made-up policy.
# Flags go to both runs. RUNS is the output directory, and MODEL the backbone.
set -eu
ROOT=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)
. "$ROOT/scripts/find_python.sh"
RUNS=${RUNS:-runs/audit-demo} SAMPLE=$ROOT/data/sample/privacy

# Small enough for a laptop: only the top four layers learn.
for task in tag classify; do
  tiankong train "$task" \
    --reuse_finished \
    --model_name_or_path "${MODEL:-google-bert/bert-base-chinese}" \
    --train_file "$SAMPLE/train.jsonl" \
    --validation_file "$SAMPLE/dev.jsonl" \
    --output_dir "$RUNS/$task" \
    --batch_size 16 \
    --num_train_epochs 10 \
    --eval_steps 100 \
    --learning_rate 2e-4 \
    --frozen_layers 8 \
    "$@" >/dev/null
done
tiankong audit "$SAMPLE/policy.txt" --tagger "$RUNS/tag" --classifier "$RUNS/classify" --html "$RUNS/audit.html"
echo "The page is $RUNS/audit.html"
