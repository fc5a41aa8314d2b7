#!/bin/bash
# A C++ program that is built against LibTorch, on Snellius. Submit it from the folder that
# holds build/train:
#   sbatch libtorch-snellius.sh
#SBATCH --partition=gpu_a100
#SBATCH --ntasks=1
#SBATCH --gpus=1
#SBATCH --cpus-per-task=18
#SBATCH --time=3:00:00
set -eo pipefail

# The modules that it was built with.
module purge
module load 2024
module load CUDA/12.6.0

# After srun, the check sees the same GPUs as the program does.
srun torchdoctor preflight -- build/train
