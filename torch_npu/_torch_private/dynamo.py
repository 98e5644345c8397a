"""Where a device is registered with Dynamo."""

from torch._dynamo import trace_rules
from torch._dynamo.device_interface import DeviceInterface, register_interface_for_device
