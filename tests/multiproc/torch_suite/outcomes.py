"""The tests that are skipped, by reason. docs/reference/torch-suite.md lists the same."""

NOT_RUN = {
    "Expects profiler events that `hccl` names differently or does not record": [
        "test_ddp_profiling_execution_trace",
        "test_ddp_profiling_torch_profiler",
        "test_ddp_sync_bn_training_vs_eval",
        "test_isend_autograd_profiler",
        "test_isend_torch_profiler",
        "test_send_recv_with_tag_autograd_profiler",
        "test_send_recv_with_tag_torch_profiler",
    ],
    "`hccl` refuses `monitored_barrier`, as NCCL does": [
        "test_monitored_barrier_failure_order",
        "test_monitored_barrier_gloo",
        "test_monitored_barrier_gloo_rank_0_timeout",
        "test_monitored_barrier_gloo_subgroup",
        "test_monitored_barrier_wait_all_ranks",
    ],
    "`hccl` refuses to receive from any source, as NCCL does": [
        "test_send_recv_any_source",
        "test_send_recv_any_source_autograd_profiler",
        "test_send_recv_any_source_torch_profiler",
    ],
    "`hccl` refuses sparse tensors": [
        "test_sparse_all_reduce_sum",
        "test_sparse_all_reduce_sum_cuda",
    ],
    "Expects Gloo's timeout text while the peers destroy the group, which `hccl` reports instead": [
        "test_barrier_timeout_arg",
    ],
    "Disabled upstream as failing: its ranks launch different numbers of collectives": [
        "test_ddp_has_finalized",
    ],
    "Expects DDP's log to name the backend, but PyTorch calls every added backend `custom`": [
        "test_ddp_logging_data_cpu",
    ],
    "Needs torchvision, and only converts a model": ["test_SyncBatchNorm_process_group"],
}

# These run and must succeed, but say nothing about hccl's operations, so they count as skipped.
IDLE_REASON = "Runs and succeeds, but launches no operation on `hccl`"
IDLE = [
    "test_Backend_enum_class",
    "test_DistributedDataParallel_requires_grad",
    "test_all_reduce_coalesced_max_complex_unsupported",
    "test_all_reduce_complex_unsupported_ops",
    "test_batch_isend_irecv_mixed_backend_err",
    "test_batch_isend_irecv_op_err",
    "test_batch_isend_irecv_op_list_err",
    "test_destroy_full_group",
    "test_destroy_group",
    "test_dump_DDP_relevant_env_vars",
    "test_get_backend",
    "test_get_rank",
    "test_get_rank_size_full_group",
    "test_get_rank_size_group",
    "test_new_subgroups",
    "test_new_subgroups_by_enumeration",
    "test_new_subgroups_by_enumeration_input_rank_exceeds_world_size",
    "test_new_subgroups_by_enumeration_negative_input_rank",
    "test_new_subgroups_group_size_exceeds_world_size",
    "test_new_subgroups_overlap_not_allowed",
    "test_new_subgroups_with_group_param",
    "test_new_subgroups_world_size_not_divisible_by_group_size",
]
