"""Each file has rules that replace some pattern of nodes. `pipeline.py` puts them in order."""
