"""What every part of profd must agree on. It imports nothing but the standard library.

It is inside the agent, because that is the one folder which `profctl run` and --attach load into a
job, whose own environment may have no profd, or another version.
"""
