"""What a store reports and the layers above it must tell from an outage."""

from torch.distributed.elastic.rendezvous import RendezvousConnectionError


class StoreFullError(RendezvousConnectionError):
    """The store takes no writes until somebody makes room, so trying again is of no use."""
