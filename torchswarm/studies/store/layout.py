"""The names of the files and subdirectories in a run directory and in a sweep directory."""

# Written by a run.
CONFIG_FILE = "config.yaml"
RUN_INFO_FILE = "run.json"
LOG_FILE = "run.log"
CHECKPOINT_DIRECTORY = "checkpoint"
RESULTS_ARCHIVE = "results.npz"
TRIALS_CSV = "results.csv"
POLICIES_DIRECTORY = "policies"
CONTROLLERS_DIRECTORY = "controllers"
GENERAL_CONTROLLER_FILE = "controller.pt"
WANDB_DIRECTORY = "wandb"

# Written by the report of a run or a sweep.
REPORT_FILE = "report.html"
FIGURES_DIRECTORY = "figures"
TABLES_DIRECTORY = "tables"

SWEEP_CONFIG_FILE = "multirun.yaml"  # Hydra writes this file

METADATA_DIRECTORY = ".torchswarm"  # lock files, the list of managed files, and a sweep's job records
JOBS_DIRECTORY = f"{METADATA_DIRECTORY}/jobs"
WANDB_OUTAGE_FILE = f"{METADATA_DIRECTORY}/wandb_outage"  # touched when a sweep's job cannot reach W&B

# Prefixes of the overrides that grant a permission to one command, and do not affect the results.
PERMISSION_OVERRIDES = ("overwrite=", "accept_changes=")
