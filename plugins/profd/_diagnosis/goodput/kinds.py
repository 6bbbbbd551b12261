"""The kinds of activity."""

TRAINING = "training"
INPUT = "input"
EVALUATION = "evaluation"
ROLLOUT = "rollout"
CHECKPOINT = "checkpoint"
LOGGING = "logging"
COMPILATION = "compilation"
STARTUP = "startup"
OTHER = "other"
KINDS = (TRAINING, INPUT, EVALUATION, ROLLOUT, CHECKPOINT, LOGGING, COMPILATION, STARTUP, OTHER)

# These never leave the account. What they are depends on whether the job goes on to train.
INFERENCE = "inference"
"""Running a model without training it: evaluation in a job that trains, and otherwise other."""
FIRST_PASS = "first pass"
"""A forward pass with gradients on, before any step: training, unless the job never trains."""
UNSTARTED = "unstarted"
"""Between a model's first run and the first step: startup after that step, and other before."""

MAX_ACTIVITIES = 64
"""The most activities that a process has."""
