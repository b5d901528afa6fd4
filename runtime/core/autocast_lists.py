"""The default rule of each op: for GPUs, those of PyTorch's CUDA autocast, and `grouped_mm`."""

_LOW = """
    _convolution _scaled_dot_product_flash_attention _thnn_fused_gru_cell _thnn_fused_lstm_cell
    addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d conv_transpose3d convolution einsum grouped_mm gru gru_cell linalg_multi_dot
    linalg_vecdot linear lstm lstm_cell matmul mm mv prelu rnn_relu rnn_relu_cell rnn_tanh
    rnn_tanh_cell scaled_dot_product_attention
"""

_FP32 = """
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d acos asin binary_cross_entropy_with_logits
    cdist cosh cosine_embedding_loss cosine_similarity cumprod cumsum dist erfinv exp expm1
    frobenius_norm group_norm hinge_embedding_loss huber_loss kl_div l1_loss layer_norm
    linalg_matrix_norm linalg_matrix_sqrth linalg_vector_norm log log10 log1p log2 log_softmax
    logsumexp margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss
    native_layer_norm nll_loss nll_loss2d norm nuclear_norm pdist poisson_nll_loss pow prod
    reciprocal renorm rms_norm rsqrt sinh smooth_l1_loss soft_margin_loss softmax softplus sum tan
    triplet_margin_loss upsample_bicubic2d upsample_bilinear2d upsample_linear1d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
"""

_WIDEST = """
    addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot
"""

GPU_RULES = {
    op: rule
    for rule, ops in (("low", _LOW), ("fp32", _FP32), ("widest", _WIDEST))
    for op in ops.split()
}

# Where only weights are stored in 16 bits, embedding tables are among the largest.
CPU_RULES = {**GPU_RULES, "embedding": "low"}

# These only move values about, so no level casts for them.
_MOVING = """
    _unsafe_view alias chunk clone contiguous detach expand flatten narrow permute reshape select
    slice split split_with_sizes squeeze t to transpose type_as unbind unflatten unsqueeze view
"""
_FRAGILE = """
    binary_cross_entropy_with_logits batch_norm cumsum exp group_norm layer_norm linalg_vector_norm
    log log_softmax logsumexp mean mse_loss native_layer_norm nll_loss pow rms_norm rsqrt softmax
    sum
"""


def rules_at(level: str, listed: dict[str, str]) -> dict[str, str]:
    """A target's `listed` rules at a level. "*" is the rule of every op that is not named."""
    low = {op: rule for op, rule in listed.items() if rule == "low"}
    moving = dict.fromkeys(_MOVING.split(), "follow")
    return {
        "o0": {},
        "od": {"*": "fp32", **moving, **low},
        "o1": listed,
        "o2": {"*": "low", **moving, **low, **dict.fromkeys(_FRAGILE.split(), "fp32")},
    }[level]
