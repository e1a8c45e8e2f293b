#!/bin/sh
# Trains a reader. Name the data after the script's name: --train_file F --validation_file F.
# Reads MODEL and NPROC, and for several machines NNODES, NODE_RANK, MASTER_ADDR and MASTER_PORT.
set -eu
ROOT=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)
. "$ROOT/scripts/find_python.sh"

export PYTHONPATH="$ROOT${PYTHONPATH:+:$PYTHONPATH}"
# --num_train_epochs 0 takes 2, or up to 5 on little data.
# These defaults are not passed, so that a warm start (MODEL=RUN) inherits the run's values:
#   --max_question_length 64 --window_length 128 --window_overlap 0.25 --max_answer_length 100 --length_penalty 1
exec "$PYTHON" -m tiankong train qa \
  --nproc "${NPROC:-auto}" \
  --model_name_or_path "${MODEL:-hfl/chinese-roberta-wwm-ext}" \
  --batch_size 24 \
  --learning_rate 7e-5 \
  --num_train_epochs 0 \
  --lr_scheduler_type linear \
  --warmup_ratio 0.1 \
  --answer_place random \
  --negative_windows 0.5 \
  --seed 42 \
  "$@"
