#!/usr/bin/env bash
# Submits a whole study to Slurm. docs/hpc.md explains it.
set -euo pipefail

usage() {
    cat <<'TEXT'
usage: submit.sh [options] BIDS OUT [-- options of bids-odfglow]

Submits the fits, the folds' training, generation and the group test, each after the last.
The same command again submits only what is missing or outdated.

  --image FILE            a Singularity image (default: bids-odfglow on PATH)
  --container-flags TEXT  for `singularity run`, such as "-B /scratch"
  --account NAME
  --partition NAME
  --gpu-partition NAME    for training (default: --partition)
  --gres TEXT             for training, or `none` to train on CPUs (default: gpu:1)
  --cpus N                for each job (default: 4)
  --mem SIZE              for each job, or `none` where the site forbids it (default: 16G)
  --mem-per-cpu SIZE      in place of --mem
  --time TIME             for each job (default: 12:00:00)
  --per-task N            participants in an array task (default: as few as 1,000 tasks allow)
  --max-running N         array tasks at once (default: 200)
  --sbatch TEXT           further sbatch options for all jobs
  --fit-sbatch TEXT, --train-sbatch TEXT, --generate-sbatch TEXT, --group-sbatch TEXT
                          the same for one stage, such as --group-sbatch "--time=2-0"
  --no-group              end with the table of accuracy, and no group test
  --dry-run               check the study and print the sbatch commands
TEXT
}

fail() {
    echo "error: $*" >&2
    exit 2
}

declare -A option=(
    [image]="" [container-flags]="" [account]="" [partition]="" [gpu-partition]="" [gres]=gpu:1
    [cpus]=4 [mem]=16G [mem-per-cpu]="" [time]=12:00:00 [per-task]="" [max-running]=200 [sbatch]=""
    [fit-sbatch]="" [train-sbatch]="" [generate-sbatch]="" [group-sbatch]=""
)
dry_run="" last_level=group folders=()

while (($#)); do
    case $1 in
    -h | --help) usage && exit ;;
    --dry-run) dry_run=yes ;;
    --no-group) last_level=participant ;;
    --) shift && break ;;
    -*)
        name=${1%%=*} && name=${name#--}
        [[ $name && ${option[$name]+known} ]] ||
            fail "$1 is not an option of submit.sh; those of bids-odfglow go after --"
        if [[ $1 == *=* ]]; then
            option[$name]=${1#*=}
        else
            (($# > 1)) || fail "$1 needs a value"
            option[$name]=$2 && shift
        fi
        ;;
    *) folders+=("$1") ;;
    esac
    shift
done

((${#folders[@]} == 2)) || fail "name the dataset and the output folder (see --help)"
[[ -d ${folders[0]} ]] || fail "${folders[0]} is not a folder"
for name in cpus per-task max-running; do
    [[ ${option[$name]:-1} =~ ^[1-9][0-9]*$ ]] || fail "--$name must be a whole number above 0"
done
for word in "$@"; do
    case ${word//_/-} in
    --participant-label* | --fold | --fold=* | --device* | --use-plugin* | --dry-run | --print-plan)
        fail "submit.sh sets ${word%%=*} for each job, so leave it out after --"
        ;;
    esac
done
bids=$(realpath -- "${folders[0]}") out=$(realpath -m -- "${folders[1]}")
[[ $out != *[%\\]* ]] || fail "Slurm cannot write logs to a path that holds % or \\"
records=$out/logs/slurm
job=$(dirname "$(realpath "$0")")/job.sh

# Sets `app` to the command that starts bids-odfglow, with these flags for the container.
choose_app() {
    app=(bids-odfglow)
    [[ ${option[image]} ]] || return 0
    local runtime flags
    runtime=$(command -v apptainer || command -v singularity) ||
        fail "neither apptainer nor singularity is on PATH"
    read -ra flags <<<"${option[container-flags]}"
    # The current folder is there for the files that options name. The order lets OUT lie in BIDS.
    app=("$runtime" run --cleanenv --no-home --pwd "$PWD")
    [[ $PWD/ == "$bids"/* || $PWD == "$out" ]] || app+=(-B "$PWD")
    app+=(-B "$bids:$bids:ro")
    [[ ! -d $out && $dry_run ]] || app+=(-B "$out")
    app+=("$@" ${flags[@]+"${flags[@]}"} "$(realpath -- "${option[image]}")")
}

# Mistakes show here and now, and not in a thousand jobs.
if [[ ${option[image]} && -z $dry_run ]]; then
    [[ $out/ != "$bids"/* || $out == "$bids"/derivatives/* ]] || fail "$out lies in the dataset"
    mkdir -p "$out"
fi
choose_app
plan=$("${app[@]}" "$bids" "$out" "$last_level" "$@" --device cpu --print-plan) || true

# The participants, or the folds, of the plan's scans whose next stage matches a pattern.
scans() { awk -F '\t' -v stage="^($1)\$" '$1 == "scan" && $5 ~ stage' <<<"$plan"; }
participants() { scans "$1" | cut -f 3 | sort -u; }
folds() { scans "$1" | cut -f 4 | sed -nE 's/^fold-([0-9]+)$/\1/p' | sort -un; }
[[ $(participants '.*') ]] || exit 1

if [[ -s $records/queued ]]; then
    queue=$(squeue --noheader --all --format=%F --user="$UID") ||
        fail "Slurm does not say whether this study is still in the queue; try again"
    ! grep -qFxf "$records/queued" <<<"$queue" ||
        fail "this study is still in the queue; wait, or: scancel $(xargs <"$records/queued")"
fi

batch=$records/$(date +%Y%m%dT%H%M%S)-$$
previous="" training=""
if [[ -z $dry_run ]]; then
    mkdir -p "$batch"
    : >"$records/queued"
    # Every job takes the plan's settings, whatever its level and whatever is edited meanwhile.
    sed -n 's/^setting\t//p' <<<"$plan" >"$batch/settings.toml"
fi

# submit STAGE LINES: an array over the participants or folds in the lines.
submit() {
    local stage=$1 items size=1 extra
    mapfile -t items < <(printf %s "$2")
    echo "$stage: ${#items[@]} to do"
    ((${#items[@]})) || return 0
    [[ $stage == train ]] || size=${option[per-task]:-$(((${#items[@]} + 999) / 1000))}

    local device=cpu partition=${option[partition]}
    local command=(
        sbatch --parsable "--job-name=odfglow-$stage" "--output=$batch/$stage-%a.log"
        "--array=0-$(((${#items[@]} - 1) / size))%${option[max-running]}"
        "--cpus-per-task=${option[cpus]}" "--time=${option[time]}"
    )
    choose_app
    if [[ $stage == train && ${option[gres]} != none ]]; then
        device=cuda partition=${option[gpu-partition]:-$partition}
        command+=("--gres=${option[gres]}")
        choose_app --nv
    fi
    [[ -z $partition ]] || command+=("--partition=$partition")
    [[ -z ${option[account]} ]] || command+=("--account=${option[account]}")
    # A participant who fails must not hold up the others, but nothing can follow without a model.
    local dependency=afterany:$previous${training:+,afterok:$training}
    [[ -z $previous ]] || command+=("--dependency=$dependency" --kill-on-invalid-dep=yes)
    read -ra extra <<<"${option[sbatch]} ${option[${stage/summary/group}-sbatch]}"
    # sbatch refuses two kinds of request for memory.
    if [[ " ${extra[*]:-}" =~ \ --mem([-=\ ]) ]]; then :
    elif [[ ${option[mem-per-cpu]} ]]; then command+=("--mem-per-cpu=${option[mem-per-cpu]}")
    elif [[ ${option[mem]} != none ]]; then command+=("--mem=${option[mem]}")
    fi
    local level=participant
    [[ $stage != train && $stage != group ]] || level=$stage
    command+=(
        ${extra[@]+"${extra[@]}"} "$job" "$stage" "$batch/$stage.txt"
        "${app[@]}" "$bids" "$out" "$level" --config-file "$batch/settings.toml" --device "$device"
    )

    if [[ $dry_run ]]; then
        echo " $(printf ' %q' "${command[@]}")"
        previous=${stage^^}
        return
    fi
    printf '%s\n' "${items[@]}" | xargs -d '\n' -n "$size" >"$batch/$stage.txt"
    if ! previous=$("${command[@]}"); then
        xargs -r scancel <"$records/queued"
        fail "Slurm refused the $stage job, so the others were cancelled"
    fi
    previous=${previous%%;*}
    echo "$previous" >>"$records/queued"
    echo "  job $previous, with its logs in $batch"
}

if [[ $(folds '.*') ]]; then
    submit fit "$(participants fit)"
    # A new fit may change any fold's model, and a new model any scan's ODFs.
    submit train "$(folds "${previous:+.*|}train")"
    training=$previous
    submit generate "$(participants "${training:+.*|}generate|report")"
else
    submit fit "$(participants 'fit|generate|report')"
fi
# One job for the whole study, which itself finds out how much of its work still holds.
submit "${last_level/participant/summary}" all
