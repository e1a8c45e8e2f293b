#!/bin/sh
# A cumulative ablation of the QA settings, and then our defaults. Flags go to every run; name the data with
# --train_file F --validation_file F. Run it again to resume.
# RUNS is the output directory, and GPUS_PER_RUN=N trains runs in parallel; the rest is as for train_qa.sh.
set -eu
ROOT=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)
. "$ROOT/scripts/find_python.sh"
export MODEL="${MODEL:-google-bert/bert-base-chinese}"

BASE='batch_size=16 max_question_length=40 window_length=150 negative_windows=0 simplify=false length_penalty=0'
CONSTANT='lr_scheduler_type=constant warmup_ratio=0' LINEAR='lr_scheduler_type=linear warmup_ratio=0.1'
ONE_EPOCH='num_train_epochs=1 learning_rate=1e-4' FIVE_EPOCHS='num_train_epochs=5 learning_rate=2.5e-5'

tiankong sweep --plan - --output_dir "${RUNS:-runs/qa-ladder}" --gpus_per_run "${GPUS_PER_RUN:-0}" \
  -- sh "$ROOT/recipes/train_qa.sh" '{flags}' "$@" <<END
1-start         $BASE $CONSTANT window_overlap=0   answer_place=centre $ONE_EPOCH
2-schedule      $BASE $LINEAR   window_overlap=0   answer_place=centre $ONE_EPOCH
3-overlap       $BASE $LINEAR   window_overlap=0.5 answer_place=centre $ONE_EPOCH
4-random-place  $BASE $LINEAR   window_overlap=0.5 answer_place=random $ONE_EPOCH
5-five-epochs   $BASE $LINEAR   window_overlap=0.5 answer_place=random $FIVE_EPOCHS
6-defaults
END
