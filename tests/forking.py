"""New processes that start with the libraries imported, which saves several seconds each."""

import multiprocessing

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(
    ["torch._dynamo", "transformers.models.gpt2.modeling_gpt2", "peft", "pandas", "scipy.stats"]
    + ["matplotlib.figure", "IPython", "nbformat", "pytest"]
)
