#!/bin/sh
# Trains Fusion. Edit the flags below, or add flags after the script's name; --raw_text_file F adds the most accuracy,
# and needs no labeled data.
# Reads MODEL, DATA_DIR and NPROC, and for several machines NNODES, NODE_RANK, MASTER_ADDR and MASTER_PORT.
set -eu
ROOT=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd)
. "$ROOT/scripts/find_python.sh"
export PYTHONPATH="$ROOT${PYTHONPATH:+:$PYTHONPATH}"

# Fusion has no published recipe: these values were tuned on 3,000 labeled passages.
# With all of ChID, try --frozen_layers 0 and a larger batch.
# Raw text trains only the head, on cached features. On a GPU, try --raw_epochs 1 --max_blanks_per_idiom 256.
exec "$PYTHON" -m tiankong train fusion \
  --nproc "${NPROC:-auto}" \
  --data_dir "${DATA_DIR:-$ROOT/data}" \
  --model_name_or_path "${MODEL:-hfl/chinese-roberta-wwm-ext}" \
  --batch_size 32 \
  --learning_rate 5e-5 \
  --head_learning_rate 2e-3 \
  --residual_learning_rate 0.05 \
  --num_train_epochs 2 \
  --warmup_ratio 0.1 \
  --frozen_layers 4 \
  --max_seq_length 512 \
  --table files \
  --raw_context_chars 24 \
  --seed 42 \
  "$@"
