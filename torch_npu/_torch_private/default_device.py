"""What `with torch.device(...)` is made of."""

from torch.utils._device import DeviceContext, _device_constructors
