#!/usr/bin/env bash
# One array task of submit.sh: job.sh STAGE LIST COMMAND...
# It runs the command on its own line of LIST.
set -u
stage=$1 list=$2
shift 2
read -ra items < <(sed -n "$((SLURM_ARRAY_TASK_ID + 1))p" "$list")

case $stage in
fit | generate) set -- "$@" --participant-label "${items[@]}" ;;
train) set -- "$@" --fold "${items[0]}" ;;
esac

# A container is not shown the job's variables.
set -- "$@" --nprocs "$SLURM_CPUS_PER_TASK"
megabytes=${SLURM_MEM_PER_NODE:-$((${SLURM_MEM_PER_CPU:-0} * SLURM_CPUS_PER_TASK))}
if ((megabytes)); then set -- "$@" --mem "$megabytes"; fi
if [[ ${CUDA_VISIBLE_DEVICES:-} ]]; then
    export {APPTAINER,SINGULARITY}ENV_CUDA_VISIBLE_DEVICES="$CUDA_VISIBLE_DEVICES"
fi

# At the time limit every process gets SIGTERM. Slurm kills the rest as soon as this script ends,
# so it stays until the checkpoint is saved.
trap : TERM
summary=$("$@")
status=$?
echo "$summary"

# Where some participants failed but the model was trained on the others, the study goes on.
if [[ $stage == train ]] && grep -q '^Model: ' <<<"$summary"; then exit 0; fi
exit "$status"
