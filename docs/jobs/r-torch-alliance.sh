#!/bin/bash
# R torch on an Alliance cluster. Submit it from the folder of train.R:
#   sbatch --account=def-YOURS r-torch-alliance.sh
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=16G
#SBATCH --time=3:00:00
set -eo pipefail

module load StdEnv/2023 r/4.5.0 cuda/12.6
export R_LIBS="$HOME/.local/R/$EBVERSIONR"

# If torch will not load here, or the GPU cannot run it, the job ends now and the log says why.
torchdoctor preflight -- Rscript train.R
