#!/bin/sh
# Sets up .venv, trains the four models on the sample and prints their accuracy. Flags go to all four.
set -eu
cd -- "$(dirname -- "$0")"
REQUIREMENTS=requirements.txt
. ./scripts/make_venv.sh

export MODEL="${MODEL:-google-bert/bert-base-chinese}" DATA_DIR=data/sample NPROC="${NPROC:-1}"
RUNS=runs/quickstart-$(date +%Y%m%d-%H%M%S)

# Small enough for a laptop: only the top four layers learn.
train() {
  name=$1
  shift
  sh "train_$name.sh" \
    --output_dir "$RUNS/$name" \
    --batch_size 25 \
    --num_train_epochs 3 \
    --learning_rate 2e-4 \
    --frozen_layers 8 \
    "$@" >/dev/null
  rm "$RUNS/$name/checkpoint.pt"  # a finished run needs only best/
}
train baseline --learning_rate 5e-5 "$@"
train CoM --negative_group_size 0 --projection_layers 0 --head_learning_rate 3e-2 "$@"
train CoMEK --negative_group_size 0 --projection_layers 0 --head_learning_rate 3e-2 "$@"
train fusion --learning_rate 5e-5 "$@"

echo
"$PYTHON" -m tiankong report "$RUNS/baseline" "$RUNS/CoM" "$RUNS/CoMEK" "$RUNS/fusion"
echo
echo "The sample is for trying the commands; it is too small to rank the models. Chance is 14%."
TEXT='为了赶在月底完成论文，她__地写了三个星期。'
printf '\ntiankong suggest %s %s\n' "$RUNS/fusion" "$TEXT"
"$PYTHON" -m tiankong suggest "$RUNS/fusion" "$TEXT"
