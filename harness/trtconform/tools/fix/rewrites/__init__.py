"""Rules that replace a node by others which compute the same. Importing a module registers its rules."""

from trtconform.tools.fix.rewrites import control, general, operators, runtime_operators
from trtconform.tools.fix.rewrites.base import REWRITES, Rewrite, rewritten

__all__ = ["REWRITES", "Rewrite", "control", "general", "operators", "rewritten", "runtime_operators"]
