#!/bin/bash
# Tests the fabric between a job's nodes. Options after the script's name go to `pinwise fabric test`:
#
#     sbatch --nodes 64 fabric-test.sbatch --min-bandwidth 380
#
# The verdict is in fabric-JOB.out and the heat map in fabric-JOB.svg. The job fails if there is a fault.
#SBATCH --job-name=fabric-test
#SBATCH --output=fabric-%j.out
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --no-kill
#SBATCH --time=30
set -eu

# srun hands this to every rank, and no process without it can join.
PINWISE_FABRIC_TOKEN=$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')
export PINWISE_FABRIC_TOKEN

# A rank or a node that dies is a finding, so it must not end the step. --wait ends one that hangs, some
# time after the first rank has left; it is long, as a rank that cannot take part leaves at once.
srun --kill-on-bad-exit=0 --no-kill --wait=1200 \
    pinwise fabric test --plot "fabric-$SLURM_JOB_ID.svg" "$@"
