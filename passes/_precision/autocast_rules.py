"""Which ops run in which precision: the lists of CUDA's torch.autocast, by op name."""

from __future__ import annotations


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Both lists also name the composite ops, such as lstm, square and cross_entropy, that autocast
# reaches through their parts.
HALF = names("""
    _convolution _scaled_dot_product_flash_attention addbmm addmm addmv addr baddbmm bmm
    chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d
    convolution einsum gru gru_cell linalg_matmul linalg_multi_dot linalg_vecdot linear lstm
    lstm_cell matmul mm mv prelu rnn_relu rnn_relu_cell rnn_tanh rnn_tanh_cell
    scaled_dot_product_attention
""")

FULL = names("""
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d acos arccos arcsin asin
    binary_cross_entropy binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss
    cosine_similarity cross_entropy ctc_loss cumprod cumsum cumulative_trapezoid dist erfinv exp
    expm1 frobenius_norm group_norm hinge_embedding_loss huber_loss kl_div l1_loss layer_norm
    linalg_matrix_norm linalg_norm linalg_vector_norm log log10 log1p log2 log_softmax logsumexp
    margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss native_layer_norm nll_loss
    nll_loss2d nll_loss_nd norm nuclear_norm pairwise_distance pdist poisson_nll_loss pow prod
    reciprocal renorm rms_norm rsqrt sinh smooth_l1_loss soft_margin_loss softmax softplus
    special_erfinv special_expm1 special_log1p special_log_softmax special_logsumexp special_softmax
    square sum sum_to_size tan trapezoid trapz triplet_margin_loss upsample_bicubic2d
    upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    upsample_trilinear3d
""")

# O2 adds these to FULL.
REDUCTIONS = names("""
    index_add logcumsumexp mean nanmean nansum scatter_add scatter_reduce std std_mean trace var
    var_mean
""")

# Their parameters and statistics stay in fp32 whatever the lists say.
NORMS = names("batch_norm group_norm instance_norm layer_norm rms_norm")
# The norms whose kernels take a half-precision input beside fp32 parameters.
MIXED_NORMS = names("batch_norm instance_norm")

# Pointwise ops take inputs of several dtypes and other ops do not, with these exceptions.
POINTWISE_OF_ONE_DTYPE = names("addcdiv addcmul atan2 heaviside lerp masked_scatter")
OTHERS_OF_SEVERAL_DTYPES = names("broadcast_tensors expand_as reshape_as type_as view_as where")

# Under autocast these fail, and the model must cast by hand. Amp runs them in fp32.
_WITHOUT_HALF_KERNELS = names("""
    cholesky cholesky_inverse cholesky_solve complex det geqrf histc igamma igammac inverse logdet
    lu_solve lu_unpack matrix_power nanquantile ormqr pinverse polar qr quantile slogdet
    special_erfcx special_gammainc special_gammaincc special_log_ndtr special_ndtri special_zeta
    stft svd triangular_solve view_as_complex
""")
_LINALG_WITH_HALF_KERNELS = HALF | names("linalg_cross linalg_diagonal linalg_matrix_exp")


def lacks_half_kernel(name: str) -> bool:
    if name.startswith("linalg_"):
        return name not in _LINALG_WITH_HALF_KERNELS
    special_function = any(part in name for part in ("_airy_", "_bessel_", "_polynomial_"))
    return special_function or name.startswith("fft_") or name in _WITHOUT_HALF_KERNELS
