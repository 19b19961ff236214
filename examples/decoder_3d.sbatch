#!/bin/bash
# sbatch examples/decoder_3d.sbatch --model ... --text ... --precision bf16-true --length 4096 --lr 1e-5 --steps 1000
#SBATCH --job-name=dszero-3d
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00

# Each node is one pipeline stage, so the tensor- and data-parallel collectives stay within a node.
# Submit it from the project's folder, on a filesystem that all nodes share.
srun --kill-on-bad-exit python "$SLURM_SUBMIT_DIR/examples/decoder_3d.py" \
    --nodes "$SLURM_NNODES" --devices "$SLURM_NTASKS_PER_NODE" --stages "$SLURM_NNODES" --tensor 2 "$@"
