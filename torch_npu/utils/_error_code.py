"""The error codes, where Ascend packages import them from."""

from torch_npu._errors import ErrCode, dist_error, graph_error, ops_error, prof_error, pta_error

__all__ = ["ErrCode", "dist_error", "graph_error", "ops_error", "prof_error", "pta_error"]
