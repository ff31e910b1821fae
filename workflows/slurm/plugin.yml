# bids-odfglow BIDS OUT group --use-plugin plugin.yml submits each step as a job of its own.
plugin: SLURM
plugin_args:
  # For every job. Each step adds its own CPUs and memory, which these overrule.
  sbatch_args: --time=12:00:00
  # For the steps that use a GPU, with --device cuda.
  gpu_sbatch_args: --gres=gpu:1
  max_jobs: 200
  # Set to false where the site forbids --mem.
  request_memory: true
