"""What train.py and sample.py need around their models.

plan.py         from the flags to a run's settings, its starting point and its folder
rehearsal.py    fitting the step to this machine, before anything is downloaded
prepare.py      from the run's text to its rows, and whatever else its model needs of the data
held_out.py     the rows for validation, and what in them was trained on
validation.py   the figures and the sample that are printed on the way
likelihood.py   the bound on the likelihood of rows and texts
saving.py       ckpt.pt and config.json
log.py          log.jsonl, divergence, and Ctrl-C

sampling.py     the loop that runs any model's sampler
directions.py   keeping ACE's direction between runs
output.py       printing samples, and writing their files
"""
