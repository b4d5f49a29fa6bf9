"""Makes the shipped workloads available to trtconform's suites."""

pytest_plugins = ["fixtures.plugin", "fixtures.conformance", "fixtures.quantized"]
