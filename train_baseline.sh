#!/bin/sh
# Trains the masked-LM baseline with the published recipe. Edit the flags below, or add flags after the script's name.
# Reads MODEL, DATA_DIR and NPROC, and for several machines NNODES, NODE_RANK, MASTER_ADDR and MASTER_PORT.
set -eu
ROOT=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd)
. "$ROOT/scripts/find_python.sh"

# --batch_size counts passages over all GPUs; 66 hold about 80 blanks, the published 10 GPUs x 8.
# The published run on 100,000 passages had 64 blanks: --batch_size 52.
# Intentional differences from the published code: a passage's other blanks are masked, and a long passage is windowed,
# not truncated.
exec "$PYTHON" "$ROOT/model.py" \
  --nproc "${NPROC:-auto}" \
  --data_dir "${DATA_DIR:-$ROOT/data}" \
  --model_name_or_path "${MODEL:-hfl/chinese-roberta-wwm-ext}" \
  --batch_size 66 \
  --learning_rate 5e-5 \
  --num_train_epochs 5 \
  --warmup_ratio 0.1 \
  --weight_decay 0 \
  --max_seq_length 512 \
  --seed 42 \
  "$@"
