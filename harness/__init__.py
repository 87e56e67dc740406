"""What train.py needs around its loop.

plan.py         from the flags to a run's settings, its starting point and its folder
rehearsal.py    fitting the step to this machine, before anything is downloaded
prepare.py      from the run's text to rows for training and for validation
run.py          the model, its EMA and its optimisers; and saving them
validation.py   the figures and the sample that are printed on the way
log.py          log.jsonl, divergence, and Ctrl-C
"""
