"""Jobs that hang, die or leak as public reports describe, and an exam on them.

A model wrote the jobs and labelled their answers from the reports and profd's manual, without
sight of profd's code and before profd had run on any of them. Do not fit a label to an answer.
"""
