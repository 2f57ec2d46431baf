#!/usr/bin/env bash
# GlaS from its files to a test score, through each host, as a user would type it. Run it on an idle machine.
# Usage: benchmarks/glas.sh GLAS_FOLDER NEW_FOLDER [tauflow|nnunet] [SEED]
set -euo pipefail
source=$1 work=$2 host=${3:-tauflow} seed=${4:-0}
mkdir "$work"
export nnUNet_raw=$work/raw nnUNet_preprocessed=$work/preprocessed nnUNet_results=$work/results
data=$nnUNet_raw/Dataset001_GlaS
timed() {
  local TIMEFORMAT="== $1 $2: %1R s"
  time "$@"
}

timed tauflow convert glas "$source" --out "$data"
if [ "$host" = tauflow ]; then
  timed tauflow train "$data" --out "$work/model" --minutes 3 --seed "$seed"
  timed tauflow predict "$work/model" "$data/imagesTs" --out "$work/masks"
else
  model=(-tr TauFlowTrainer -p TauFlowPlans -device cpu)
  timed nnUNetv2_plan_and_preprocess -d 1 -pl TauFlowPlanner -c 2d --verify_dataset_integrity -npfp 2 -np 2
  TAUFLOW_MINUTES=5 timed nnUNetv2_train 1 2d all "${model[@]}"
  timed nnUNetv2_predict -d 1 -c 2d -f all "${model[@]}" -i "$data/imagesTs" -o "$work/masks"
fi
tauflow evaluate "$work/masks" "$data/labelsTs" --size 224
tauflow evaluate "$work/masks" "$data/labelsTs"
