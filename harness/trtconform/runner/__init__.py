"""The ways into the pipeline: supervised processes, the objects behind the fixtures, and `judge`."""
