"""Tests and notebooks never touch the user's remembered work, and write no progress to a log."""

import os

os.environ["SCIT_CACHE"] = "off"  # tests/test_remembered.py gives each test a folder of its own
os.environ["SCIT_PROGRESS"] = "0"
os.environ.pop("SCIT_CACHE_GB", None)
