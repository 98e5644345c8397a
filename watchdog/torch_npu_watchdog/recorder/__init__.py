"""Follows the calls of Gloo, NCCL and Huawei's hccl. Only this part imports torch."""
