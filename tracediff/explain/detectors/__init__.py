"""Each tries to reproduce the candidate from the reference. `diagnosis.py` lists them in order."""
