"""How the nodes find each other, and agree within a round. `etcd-v3` is in `etcd`."""
