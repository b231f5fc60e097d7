"""The ops that a file may name: ours, and those of ATen that only compute.

The list leaves out what reads files or prints, what skips its bounds checks, what resizes or
re-points storage, sparse, nested and quantized tensors, vendors' kernels, and backward formulas
other than elementwise ones, since they trust their indices.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch

import stepgraph._ops  # noqa: F401  (fills OPS)
from stepgraph._compat.overloads import only_computes_tensors
from stepgraph._ir.errors import suggest
from stepgraph._ir.op import OPS

from .codecs import Invalid, shown

_NAMES = """
    __and__ __lshift__ __or__ __rshift__ __xor__ _adaptive_avg_pool2d _adaptive_avg_pool3d
    _batch_norm_no_update _batch_norm_with_update_functional _cdist_forward _conj _conj_physical
    _convolution _convolution_mode _embedding_bag _embedding_bag_forward_only _fft_c2c _fft_c2r
    _fft_r2c _grouped_mm _int_mm _log_softmax _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training _pdist_forward
    _safe_softmax _sample_dirichlet _softmax _standard_gamma _to_copy _unsafe_view
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_lanczos2d_aa _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d _weight_norm abs absolute acos acosh
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
    adaptive_max_pool2d adaptive_max_pool3d add addbmm addcdiv addcmul addmm addmv addr adjoint
    affine_grid_generator alias alias_copy all alpha_dropout amax amin aminmax angle any arange
    arccos arccosh arcsin arcsinh arctan arctan2 arctanh argmax argmin argsort argwhere as_strided
    as_strided_copy as_strided_scatter asin asinh atan atan2 atanh atleast_1d atleast_2d atleast_3d
    avg_pool1d avg_pool2d avg_pool3d baddbmm bartlett_window batch_norm bernoulli bilinear
    binary_cross_entropy binary_cross_entropy_with_logits bincount binomial bitwise_and
    bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor blackman_window
    block_diag bmm broadcast_tensors broadcast_to bucketize cartesian_prod cat cauchy cdist ceil
    celu chain_matmul chalf channel_shuffle cholesky cholesky_inverse cholesky_solve chunk clamp
    clamp_max clamp_min clip clone col2im column_stack combinations complex concat concatenate conj
    conj_physical constant_pad_nd contiguous conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d conv_transpose3d convolution copy copysign corrcoef cos cosh
    cosine_embedding_loss cosine_similarity count_nonzero cov cross cross_entropy_loss ctc_loss
    cummax cummin cumprod cumsum cumulative_trapezoid deg2rad det detach detach_copy diag diag_embed
    diagflat diagonal diagonal_copy diagonal_scatter diff digamma dist div divide dot dropout dsplit
    dstack einsum elu elu_backward embedding embedding_bag embedding_renorm empty empty_like
    empty_permuted empty_strided eq erf erfc erfinv exp exp2 expand expand_as expand_copy expm1
    exponential eye fake_quantize_per_channel_affine fake_quantize_per_channel_affine_cachemask
    fake_quantize_per_tensor_affine fake_quantize_per_tensor_affine_cachemask feature_alpha_dropout
    feature_dropout fft_fft fft_fft2 fft_fftfreq fft_fftn fft_fftshift fft_hfft fft_hfft2 fft_hfftn
    fft_ifft fft_ifft2 fft_ifftn fft_ifftshift fft_ihfft fft_ihfft2 fft_ihfftn fft_irfft fft_irfft2
    fft_irfftn fft_rfft fft_rfft2 fft_rfftfreq fft_rfftn fill fix flatten flip fliplr flipud
    float_power floor floor_divide fmax fmin fmod frac fractional_max_pool2d fractional_max_pool3d
    frexp frobenius_norm full full_like gather gcd ge gelu gelu_backward geometric geqrf ger glu
    gradient greater greater_equal grid_sampler grid_sampler_2d grid_sampler_3d group_norm gru
    gru_cell gt hamming_window hann_window hardshrink hardshrink_backward hardsigmoid
    hardsigmoid_backward hardswish hardswish_backward hardtanh hardtanh_backward hash_tensor
    heaviside hinge_embedding_loss histc histogram histogramdd hsplit hstack huber_loss hypot i0
    igamma igammac im2col imag index index_add index_copy index_fill index_put index_reduce
    index_select inner instance_norm inverse isclose isfinite isin isinf isnan isneginf isposinf
    isreal istft kaiser_window kl_div kron kthvalue l1_loss layer_norm lcm ldexp le leaky_relu
    leaky_relu_backward lerp less less_equal lgamma lift lift_fresh lift_fresh_copy linalg__powsum
    linalg_cholesky linalg_cholesky_ex linalg_cond linalg_cross linalg_det linalg_diagonal
    linalg_eig linalg_eigh linalg_eigvals linalg_eigvalsh linalg_householder_product linalg_inv
    linalg_inv_ex linalg_ldl_factor linalg_ldl_factor_ex linalg_ldl_solve linalg_lstsq linalg_lu
    linalg_lu_factor linalg_lu_factor_ex linalg_lu_solve linalg_matmul linalg_matrix_exp
    linalg_matrix_norm linalg_matrix_power linalg_matrix_rank linalg_matrix_sqrth linalg_multi_dot
    linalg_norm linalg_pinv linalg_polar linalg_qr linalg_slogdet linalg_solve linalg_solve_ex
    linalg_solve_triangular linalg_svd linalg_svdvals linalg_tensorinv linalg_tensorsolve
    linalg_vander linalg_vecdot linalg_vector_norm linear linspace log log10 log1p log2 log_normal
    log_sigmoid log_sigmoid_forward log_softmax logaddexp logaddexp2 logcumsumexp logdet logical_and
    logical_not logical_or logical_xor logit logit_backward logspace logsumexp lstm lstm_cell lt
    lu_solve lu_unpack mH mT margin_ranking_loss masked_fill masked_scatter masked_select matmul
    matrix_H matrix_exp matrix_power max max_pool1d max_pool1d_with_indices max_pool2d
    max_pool2d_with_indices max_pool3d max_pool3d_with_indices max_unpool2d max_unpool3d maximum
    mean median meshgrid min minimum mish mish_backward mm mode moveaxis movedim mse_loss msort mul
    multi_margin_loss multilabel_margin_loss multilabel_margin_loss_forward multinomial multiply mv
    mvlgamma nan_to_num nanmean nanmedian nanquantile nansum narrow narrow_copy native_dropout
    native_dropout_backward native_group_norm native_layer_norm ne neg negative new_empty
    new_empty_strided new_full new_ones new_zeros nextafter nll_loss nll_loss2d nll_loss2d_forward
    nll_loss_forward nll_loss_nd nonzero nonzero_numpy nonzero_static norm norm_except_dim normal
    normal_functional not_equal nuclear_norm numpy_T one_hot ones ones_like orgqr ormqr outer pad
    pad_sequence pairwise_distance pdist permute permute_copy pinverse pixel_shuffle pixel_unshuffle
    poisson poisson_nll_loss polar polygamma positive pow prelu prod put qr quantile rad2deg rand
    rand_like randint randint_like randn randn_like random randperm range ravel real reciprocal
    reflection_pad1d reflection_pad2d reflection_pad3d relu relu6 remainder renorm repeat
    repeat_interleave replication_pad1d replication_pad2d replication_pad3d reshape reshape_as
    resolve_conj resolve_neg rms_norm rnn_relu rnn_relu_cell rnn_tanh rnn_tanh_cell roll rot90 round
    row_stack rrelu rrelu_with_noise_functional rsqrt rsub scalar_tensor
    scaled_dot_product_attention scatter scatter_add scatter_reduce searchsorted segment_reduce
    select select_copy select_scatter selu sgn sigmoid sigmoid_backward sign signbit silu
    silu_backward sin sinc sinh slice slice_copy slice_scatter slogdet smooth_l1_loss
    soft_margin_loss softmax softplus softplus_backward softshrink softshrink_backward sort
    special_airy_ai special_bessel_j0 special_bessel_j1 special_bessel_y0 special_bessel_y1
    special_chebyshev_polynomial_t special_chebyshev_polynomial_u special_chebyshev_polynomial_v
    special_chebyshev_polynomial_w special_digamma special_entr special_erf special_erfc
    special_erfcx special_erfinv special_exp2 special_expit special_expm1 special_gammainc
    special_gammaincc special_gammaln special_hermite_polynomial_h special_hermite_polynomial_he
    special_i0 special_i0e special_i1 special_i1e special_laguerre_polynomial_l
    special_legendre_polynomial_p special_log1p special_log_ndtr special_log_softmax special_logit
    special_logsumexp special_modified_bessel_i0 special_modified_bessel_i1
    special_modified_bessel_k0 special_modified_bessel_k1 special_multigammaln special_ndtr
    special_ndtri special_polygamma special_psi special_round special_scaled_modified_bessel_k0
    special_scaled_modified_bessel_k1 special_shifted_chebyshev_polynomial_t
    special_shifted_chebyshev_polynomial_u special_shifted_chebyshev_polynomial_v
    special_shifted_chebyshev_polynomial_w special_sinc special_softmax special_spherical_bessel_j0
    special_xlog1py special_xlogy special_zeta split split_copy split_with_sizes
    split_with_sizes_copy sqrt square squeeze squeeze_copy stack std std_mean stft sub subtract sum
    sum_to_size svd swapaxes swapdims t t_copy take take_along_dim tan tanh tanh_backward
    tensor_split tensordot threshold threshold_backward tile to topk trace transpose transpose_copy
    trapezoid trapz triangular_solve tril tril_indices triplet_margin_loss triu triu_indices
    true_divide trunc type_as unbind unbind_copy unflatten unfold unfold_copy uniform
    unique_consecutive unique_dim unique_dim_consecutive unsafe_chunk unsafe_split
    unsafe_split_with_sizes unsqueeze unsqueeze_copy upsample_bicubic2d upsample_bilinear2d
    upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
    vander var var_mean vdot view view_as view_as_complex view_as_complex_copy view_as_real
    view_as_real_copy view_copy vsplit vstack where xlogy zero zeros zeros_like
"""
ATEN_NAMES = frozenset(_NAMES.split())
_UPGRADE = "upgrade stepgraph or torch, if a newer one wrote the file"


def op_named(name: str) -> Any:
    """`aten.add.Tensor`, `stepgraph.lamb` or `getitem`. Nothing is imported to find it."""
    match name.split("."):
        case ["getitem"]:
            return operator.getitem
        case ["stepgraph", own]:
            if own in OPS:
                return OPS[own]
            raise _unknown(name, suggest(own, OPS, ""))
        case ["stepgraph", library, own]:
            if (full := f"{library}.{own}") in OPS:
                return OPS[full]
            cause = f"the op {shown(full)} is not stepgraph's, and nothing has defined it"
            raise Invalid(cause, "first import the module that defines it with sg.op")
        case ["aten", packet, overload] if packet in ATEN_NAMES:
            overloads = getattr(torch.ops.aten, packet, None)
            if overloads is None or overload not in overloads.overloads():
                fix = f"{suggest(overload, overloads.overloads())}; " if overloads else ""
                cause = f"the op {shown(name)} is unknown to torch {torch.__version__}"
                raise Invalid(cause, fix + _UPGRADE)
            if only_computes_tensors(found := getattr(overloads, overload)):
                return found
        case ["aten", packet, _] if not hasattr(torch.ops.aten, packet):
            raise _unknown(name, suggest(packet, sorted(ATEN_NAMES), ""))
    raise Invalid(
        f"the op {shown(name)} is not one that a program file may hold",
        "express it with ordinary torch functions; files hold only ATen ops that just compute",
    )


@functools.cache
def _unknown(name: str, nearest: str) -> Invalid:
    fix = f"{nearest} Or {_UPGRADE}" if nearest else _UPGRADE
    return Invalid(f"the op {shown(name)} is unknown", fix)
