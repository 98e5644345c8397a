"""The fused operators, written the slow and plain way or with PyTorch's own functions.

Each takes its operator's arguments, and returns the results that have a gradient by position.
"""

import itertools

import torch
from torch.nn import functional


def npu_rms_norm(x, gamma, epsilon=1e-6):
    return {0: functional.rms_norm(x, gamma.shape, gamma, epsilon)}


def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    return {**npu_rms_norm(x1 + x2, gamma, epsilon), 2: x1 + x2}


def npu_rotary_mul(x, r1, r2, rotary_mode="half", rotate=None):
    size = x.shape[-1]
    if rotate is None:
        rotate = x.new_zeros(size, size)
        for pair in range(size // 2):
            a, b = (pair, pair + size // 2) if rotary_mode == "half" else (2 * pair, 2 * pair + 1)
            rotate[a, b], rotate[b, a] = 1, -1
    return {0: x * r1 + torch.einsum("...i,ij->...j", x, rotate) * r2}


def npu_swiglu(x, dim=-1):
    a, b = x.chunk(2, dim)
    return {0: a / (1 + torch.exp(-a)) * b}


def npu_fast_gelu(x):
    return {0: x / (1 + torch.exp(-1.702 * x))}


def npu_dtype_cast(x, dtype):
    return {0: x}


def npu_cross_entropy_loss(input, target, weight=None, **options):
    return {0: functional.cross_entropy(input, target, weight, **options).reshape(-1)}


def npu_moe_token_permute(tokens, indices, num_out_tokens=None):
    routes = indices.reshape(len(tokens), -1).tolist()
    order = sorted((expert, token) for token, experts in enumerate(routes) for expert in experts)
    return {0: torch.stack([tokens[token] for _, token in order][: num_out_tokens or None])}


def npu_moe_token_unpermute(rows, sorted_indices, probs=None, restore_shape=None):
    chosen = [rows[at] if at < len(rows) else 0 * rows[0] for at in sorted_indices.tolist()]
    if probs is not None:
        each = iter(chosen)
        chosen = [sum(prob * next(each) for prob in token) for token in probs]
    return {0: torch.stack(chosen)}


def npu_grouped_matmul(
    x, weight, bias=None, group_list=None, split_item=0, group_type=0, group_list_type=0, act_type=0
):
    weights = weight[0] if weight[0].dim() == 3 else weight
    biases = bias[0] if bias and bias[0].dim() == 2 else bias
    groups = list(enumerate(len(each) for each in x))
    if group_list is not None:
        listed = torch.as_tensor(group_list)
        listed = listed.diff(prepend=listed.new_zeros(1)) if group_list_type == 0 else listed
        groups = listed.tolist() if group_list_type == 2 else list(enumerate(listed.tolist()))
    results, start = [], 0
    for position, (group, size) in enumerate(groups):
        part, start = slice(start, start + size), start + size
        if group_type == 2:
            results.append(x[0][:, part] @ weight[0][part])
        else:
            rows = x[position] if len(x) > 1 else x[0][part]
            results.append(rows @ weights[group] + (biases[group] if bias else 0))
    if split_item >= 2 and group_type == 2:
        results = [torch.stack(results)]
    elif split_item >= 2:
        unused = x[0].new_zeros(sum(map(len, x)) - start, results[0].shape[1])
        results = [torch.cat([*results, unused])]
    activation = {
        0: lambda y: y,
        1: torch.relu,
        2: lambda y: functional.gelu(y, approximate="tanh"),
        4: lambda y: npu_fast_gelu(y)[0],
        5: functional.silu,
    }[act_type]
    return dict(enumerate(map(activation, results)))


def attention_scores(
    query,
    key,
    pse=None,
    atten_mask=None,
    scale=1.0,
    sparse_mode=0,
    pre_tockens=2**31,
    next_tockens=2**31,
):
    """For (batch, head, position, feature), with minus infinity for what is hidden."""
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = (query @ key.mT + (0 if pse is None else pse)) * scale
    if atten_mask is None:
        return scores
    queries, keys = scores.shape[-2:]
    everything = torch.ones(queries, keys, dtype=torch.bool)
    corner = keys - queries
    given = ~atten_mask[..., :queries, :keys].bool()
    if sparse_mode == 0:
        seen = given & everything.tril(next_tockens).triu(-pre_tockens)
    elif sparse_mode == 1:
        seen = given
    elif sparse_mode == 4:
        seen = everything.tril(corner + next_tockens).triu(corner - pre_tockens)
    else:
        seen = everything.tril(0 if sparse_mode == 2 else corner)
    return scores.masked_fill(~seen, -torch.inf)


def _attend(query, key, value, sink=None, **options):
    scores = attention_scores(query, key, **options).exp()
    total = scores.sum(-1, keepdim=True) + (0 if sink is None else sink.exp()[:, None, None])
    weights = scores / total.clamp(min=1e-100)
    return weights @ value.repeat_interleave(query.shape[1] // value.shape[1], 1)


def npu_fusion_attention(
    query, key, value, heads, layout, actual_seq_qlen=None, actual_seq_kvlen=None, **options
):
    options.pop("softmax_layout", None)
    if layout == "TND":
        result = query.new_zeros(*query.shape[:2], value.shape[2])
        ends = [(0, 0), *zip(actual_seq_qlen, actual_seq_kvlen, strict=True)]
        for (q0, k0), (q1, k1) in itertools.pairwise(ends):
            if q0 < q1:
                tensors = query[q0:q1], key[k0:k1], value[k0:k1]
                one = _attend(*(each.transpose(0, 1)[None] for each in tensors), **options)
                result[q0:q1] = one[0].transpose(0, 1)
        return {0: result}
    tensors, letters = [query, key, value], layout.replace("H", "ND")
    if "H" in layout:
        key_heads = key.shape[-1] * heads // query.shape[-1]
        counts = heads, key_heads, key_heads
        tensors = [t.unflatten(-1, (n, -1)) for t, n in zip(tensors, counts, strict=True)]
    result = _attend(*(torch.einsum(f"{letters}->BNSD", each) for each in tensors), **options)
    result = torch.einsum(f"BNSD->{letters}", result)
    return {0: result.flatten(-2) if "H" in layout else result}


npu_fusion_attention_v3 = npu_fusion_attention
