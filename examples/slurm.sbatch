#!/usr/bin/env bash
# Trains through preemption and past the time limit. docs/guides/slurm.md has the details.
#
#   sbatch --gpus=4 slurm.sbatch python train.py                                 on one node
#   GRADWIRE_JOIN=token sbatch --gpus=4 --array=1-8 slurm.sbatch python train.py    on up to eight
#
#SBATCH --nodes=1
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180

gradwire run -- "$@" &
run=$!

# Slurm kills what is left once this shell has ended, so it must outlast the saving.
# Unlike SIGTERM, SIGHUP never counts as a second request, which would stop `run` at once.
trap 'kill -HUP $run' TERM
trap 'is_out_of_time=1; kill -HUP $run' USR1
while kill -0 $run 2>/dev/null; do wait $run; done
wait $run
code=$?

# Slurm requeues a preempted job by itself, but not one that reaches its time limit.
if [ "${is_out_of_time:-}" ] && [ $code != 0 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $code
