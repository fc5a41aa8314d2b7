#!/bin/bash
# PyTorch training in bf16 with uv, one task per GPU, on any Slurm cluster. Run `uv sync` on the
# login node, and have torchdoctor on PATH. Then, from the project's folder:
#   sbatch uv-slurm.sh
#SBATCH --nodes=2
#SBATCH --gpus-per-node=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=3:00:00
set -eo pipefail

# Every node is checked before any task starts. Compute nodes may have no network: --no-sync.
uv run --no-sync torchdoctor preflight --all-nodes --gpus 2 --min-capability 8.0 -- \
    srun python train.py
