#!/bin/bash
# sbatch examples/slurm.sbatch model=hf model.name=... data.path=...
#SBATCH --job-name=dszero
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# The notice must cover one accumulation window and two saves.
#SBATCH --signal=SIGUSR1@300

# The working folder must be on a filesystem that all nodes share.
srun --kill-on-bad-exit dszero train \
    trainer.num_nodes="$SLURM_NNODES" trainer.devices="$SLURM_NTASKS_PER_NODE" \
    strategy.stage=3 strategy.checkpoint.format=sharded ckpt_path=last "$@"
