#!/bin/bash
# Replays a run on one node. The arguments are those of `hitfinder replay`:
#
#   sbatch deploy/replay.slurm /data/r0042 -o /scratch/r0042-hits --geometry detector.geom
#
# Two minutes before the time limit it closes its files and queues itself again, to resume.

#SBATCH --job-name=hitfinder
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=16
#SBATCH --mem-per-cpu=1G
#SBATCH --time=02:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

set -u

hitfinder replay --workers "$SLURM_CPUS_PER_TASK" "$@" &
replay=$!
out_of_time=false
trap 'out_of_time=true; kill -TERM "$replay"' USR1

wait "$replay"
status=$?
if $out_of_time; then
    wait "$replay" # the signal ended the first wait
    status=$?
    if [ "$status" -eq 130 ]; then
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit "$status"
