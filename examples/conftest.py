"""An example is a project of its own. pytest collects its tests only from inside its folder."""

collect_ignore_glob = ["*"]
