"""A torch module, and the function that hands it to trtconform."""

import torch


def make():
    """Returns the module and its inputs. Load your own weights here."""
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.GELU(), torch.nn.Linear(64, 16))
    # Each entry of a list is a sample. These differ in their first axis, so it is exported as dynamic.
    return module, [torch.randn(2, 16), torch.randn(8, 16)]
