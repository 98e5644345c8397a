"""`torch-npu preflight`: tests a whole node, with a process for each device."""
