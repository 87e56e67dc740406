"""What train.py needs around its loop: the plan of a run, its data, its rehearsal and its files."""
