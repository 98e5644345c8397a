"""`torch-npu selftest`: tests this package against the driver, where `preflight` tests hardware."""
