#!/usr/bin/env bash
# Trains SMN on BUSI, or on one LGG site, and scores each kind of adaptation on the test part.
# Usage: benchmarks/adaptation.sh busi|lgg SOURCE NEW_FOLDER
set -euo pipefail
set=$1 source=$2 work=$3
mkdir "$work"
export OMP_NUM_THREADS=1
train=(tauflow train "$work/data" --network smn --steps 6000)
score=(python "$(dirname "$0")/adaptation.py" "$work/model" "$work/data")

if [ "$set" = busi ]; then
  tauflow convert busi "$source" --out "$work/data"
  "${train[@]}" --out "$work/model"
  "${train[@]}" --out "$work/ablation" --network-args '{"self_activation": false}'
  "${score[@]}" --options --ablation "$work/ablation"
else
  # Nine of DU's 45 patients are the test at home; the other sites are the real shifts.
  tauflow convert lgg "$source" --out "$work/data" \
    --test TCGA_DU_{5849,5871,6404,7008,7018,7301,8162,8167,A5TT} 'TCGA_'{CS,EZ,FG,HT}'_*'
  "${train[@]}" --out "$work/model"
  "${score[@]}" --site 'TCGA_[A-Z]+' --patient 'TCGA_[A-Z]+_[^_]+'
fi
