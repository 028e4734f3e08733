import os

# torch looks up the name of every address that its store connects to, even 127.0.0.1. These keep
# those queries from leaving the machine, and torch from warning that they failed.
os.environ.setdefault("RES_OPTIONS", "attempts:0")
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
