"""Explains a job that has ended, from its post-mortem or from torch's dumps."""

from profd._diagnosis.deaths.diagnosis import DeathDiagnosis, diagnose_death
from profd.client._postmortem.dump_diagnosis import diagnose_dumps

__all__ = ["DeathDiagnosis", "diagnose_death", "diagnose_dumps"]
