"""Control flow, sequences and optionals."""

from trtconform.ops.registry import EVERY, register

register("If Scan", control_flow=True)
register("Loop", control_flow=True, indices=(0,))
register("SequenceConstruct", containers=True, makes_sequence=True, moves=EVERY)
register("SplitToSequence", containers=True, makes_sequence=True, moves=(0,))
register("SequenceInsert", containers=True, makes_sequence=True, moves=(0, 1))
register("SequenceEmpty SequenceErase SequenceMap", containers=True, makes_sequence=True)
register("SequenceAt ConcatFromSequence", containers=True, moves=(0,))
register("SequenceLength", containers=True, ignores_values=True)
register("Optional OptionalGetElement OptionalHasElement", containers=True)
