#!/bin/sh
# Trains CoM with the published recipe. Edit the flags below, or add flags after the script's name.
# Reads MODEL, DATA_DIR and NPROC, and for several machines NNODES, NODE_RANK, MASTER_ADDR and MASTER_PORT.
set -eu
ROOT=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd)
. "$ROOT/scripts/find_python.sh"

# --batch_size counts passages over all GPUs; 52 hold about 64 blanks, the published 8 GPUs x 8.
# --negative_group_size 8 takes negatives from one published GPU's blanks, on any number of GPUs; 0 uses the whole batch.
# Intentional differences from the published code: a passage's other blanks are masked, and a long passage is windowed,
# not truncated; the loss counts a repeated negative once, not once for each occurrence.
exec "$PYTHON" "$ROOT/idiom_token.py" \
  --nproc "${NPROC:-auto}" \
  --data_dir "${DATA_DIR:-$ROOT/data}" \
  --model_name_or_path "${MODEL:-hfl/chinese-roberta-wwm-ext}" \
  --batch_size 52 \
  --learning_rate 5e-5 \
  --num_train_epochs 5 \
  --warmup_ratio 0.1 \
  --weight_decay 0 \
  --max_seq_length 512 \
  --negatives batch \
  --negative_group_size 8 \
  --projection_layers 18 \
  --temperature 0.05 \
  --blank_idiom_weight 1 \
  --idiom_idiom_weight 1 \
  --seed 42 \
  "$@"
