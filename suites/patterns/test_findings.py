"""The smallest graph for each confirmed fault, and a control that differs from it in one thing."""


def test_fault(fault, conforms):
    conforms(fault, workload="findings")


def test_control(control, conforms):
    conforms(control, workload="their controls")
