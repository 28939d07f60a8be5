"""The ATen operators that a loaded file may ask PyTorch to run.

Each computes its result from its operands alone. It checks the indices and sizes that it is given,
or `runtime.preconditions` does. Left out on purpose: whatever reads files, writes to an operand,
exposes unwritten or raw memory (`empty`, `as_strided`), or trusts its operands (`_unsafe_index`,
`embedding_bag`, sparse constructors, backward kernels).
"""

_ELEMENTWISE = """
abs absolute acos acosh add addcdiv addcmul __and__ angle arccos arccosh arcsin arcsinh arctan
arctan2 arctanh asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or
bitwise_right_shift bitwise_xor ceil celu clamp clamp_max clamp_min clip complex _conj conj
conj_physical copysign cos cosh deg2rad digamma div divide elu eq erf erfc erfinv exp exp2 expm1
fill fix float_power floor floor_divide fmax fmin fmod frac frexp gcd ge gelu glu greater
greater_equal gt hardshrink hardsigmoid hardswish hardtanh heaviside hypot i0 igamma igammac imag
isclose isfinite isin isinf isnan isneginf isposinf isreal lcm ldexp le leaky_relu lerp less
less_equal lgamma log log10 log1p log2 log_sigmoid log_sigmoid_forward logaddexp logaddexp2
logical_and logical_not logical_or logical_xor logit __lshift__ lt masked_fill maximum minimum mish
mul multiply mvlgamma nan_to_num ne neg negative nextafter not_equal __or__ polar polygamma positive
pow prelu _prelu_kernel rad2deg real reciprocal relu relu6 remainder resolve_conj resolve_neg round
rrelu __rshift__ rsqrt rsub selu sgn sigmoid sign signbit silu sin sinc sinh softplus softshrink
sqrt square sub subtract tan tanh threshold true_divide trunc where xlogy __xor__ zero
"""
_REDUCTIONS = """
all amax amin aminmax any argmax argmin argsort bincount bucketize corrcoef count_nonzero cov cummax
cummin cumprod cumsum cumulative_trapezoid dist frobenius_norm gradient hash_tensor histc histogram
histogramdd kthvalue linalg_matrix_norm linalg_norm linalg_vector_norm _log_softmax log_softmax
logcumsumexp logsumexp max mean median min mode msort nanmean nanmedian nanquantile nansum norm
norm_except_dim nuclear_norm prod quantile renorm _safe_softmax searchsorted segment_reduce _softmax
softmax sort std std_mean sum sum_to_size topk trace trapezoid trapz _unique _unique2
unique_consecutive unique_dim unique_dim_consecutive var var_mean
"""
_MOVEMENT = """
adjoint alias alias_copy argwhere atleast_1d atleast_2d atleast_3d block_diag broadcast_tensors
broadcast_to cartesian_prod cat channel_shuffle chunk clone col2im column_stack combinations concat
concatenate constant_pad_nd contiguous copy detach detach_copy diag diag_embed diagflat diagonal
diagonal_copy diagonal_scatter diff dsplit dstack embedding embedding_renorm expand expand_as
expand_copy flatten flip fliplr flipud gather hsplit hstack im2col index index_add index_copy
index_fill index_put index_reduce index_select lift_fresh lift_fresh_copy linalg_diagonal mH mT
masked_scatter masked_select matrix_H meshgrid moveaxis movedim narrow narrow_copy nonzero
nonzero_numpy nonzero_static numpy_T one_hot pad pad_sequence permute permute_copy pixel_shuffle
pixel_unshuffle put ravel reflection_pad1d reflection_pad2d reflection_pad3d repeat
repeat_interleave replication_pad1d replication_pad2d replication_pad3d reshape reshape_as roll
rot90 row_stack scatter scatter_add scatter_reduce select select_copy select_scatter slice
slice_copy slice_scatter split split_copy split_with_sizes split_with_sizes_copy squeeze
squeeze_copy stack swapaxes swapdims sym_storage_offset t t_copy take take_along_dim tensor_split
tile to _to_copy transpose transpose_copy tril triu type_as unbind unbind_copy unflatten unfold
unfold_copy unsafe_chunk _unsafe_masked_index _unsafe_masked_index_put_accumulate unsafe_split
unsafe_split_with_sizes _unsafe_view unsqueeze unsqueeze_copy view view_as view_as_complex
view_as_complex_copy view_as_real view_as_real_copy view_copy vsplit vstack
"""
_CREATION = """
arange bartlett_window bernoulli binomial blackman_window cauchy exponential eye fft_fftfreq
fft_rfftfreq full full_like geometric hamming_window hann_window kaiser_window linalg_vander
linspace log_normal logspace multinomial new_full new_ones new_zeros normal normal_functional ones
ones_like poisson rand rand_like randint randint_like randn randn_like random randperm range
scalar_tensor tril_indices triu_indices uniform vander zeros zeros_like
"""
_LAYERS = """
adaptive_avg_pool1d _adaptive_avg_pool2d adaptive_avg_pool2d _adaptive_avg_pool3d
adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
affine_grid_generator alpha_dropout avg_pool1d avg_pool2d avg_pool3d batch_norm
_batch_norm_with_update_functional bilinear binary_cross_entropy binary_cross_entropy_with_logits
conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution
cosine_embedding_loss cosine_similarity cross_entropy_loss dropout feature_alpha_dropout
feature_dropout fractional_max_pool2d fractional_max_pool3d grid_sampler grid_sampler_2d
grid_sampler_3d group_norm gru gru_cell hinge_embedding_loss huber_loss instance_norm kl_div l1_loss
layer_norm linear lstm lstm_cell margin_ranking_loss max_pool1d max_pool1d_with_indices max_pool2d
max_pool2d_with_indices max_pool3d max_pool3d_with_indices max_unpool2d max_unpool3d mse_loss
multi_margin_loss multilabel_margin_loss native_batch_norm _native_batch_norm_legit
_native_batch_norm_legit_functional _native_batch_norm_legit_no_training native_dropout
native_group_norm native_layer_norm nll_loss nll_loss2d nll_loss_nd pairwise_distance pdist
poisson_nll_loss rms_norm rnn_relu rnn_relu_cell rnn_tanh rnn_tanh_cell scaled_dot_product_attention
smooth_l1_loss soft_margin_loss triplet_margin_loss upsample_bicubic2d _upsample_bicubic2d_aa
upsample_bilinear2d _upsample_bilinear2d_aa _upsample_lanczos2d_aa upsample_linear1d
upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
_upsample_nearest_exact2d _upsample_nearest_exact3d upsample_trilinear3d
"""
_ALGEBRA = """
addbmm addmm addmv addr baddbmm bmm cdist chain_matmul cholesky_inverse cholesky_solve cross det dot
einsum fft_fft fft_fft2 fft_fftn fft_fftshift fft_hfft fft_hfft2 fft_hfftn fft_ifft fft_ifft2
fft_ifftn fft_ifftshift fft_ihfft fft_ihfft2 fft_ihfftn fft_irfft fft_irfft2 fft_irfftn fft_rfft
fft_rfft2 fft_rfftn geqrf ger inner inverse istft kron linalg_cholesky linalg_cholesky_ex
linalg_cond linalg_cross linalg_det linalg_eig linalg_eigh linalg_eigvals linalg_eigvalsh
linalg_householder_product linalg_inv linalg_inv_ex linalg_ldl_factor linalg_ldl_factor_ex
linalg_ldl_solve linalg_lstsq linalg_lu linalg_lu_factor linalg_lu_factor_ex linalg_lu_solve
linalg_matmul linalg_matrix_exp linalg_matrix_power linalg_matrix_rank linalg_matrix_sqrth
linalg_multi_dot linalg_pinv linalg_polar linalg_qr linalg_slogdet linalg_solve linalg_solve_ex
linalg_solve_triangular linalg_svd linalg_svdvals linalg_tensorinv linalg_tensorsolve linalg_vecdot
logdet lu_solve lu_unpack _lu_with_info matmul matrix_exp matrix_power mm mv orgqr ormqr outer
pinverse slogdet stft svd tensordot triangular_solve vdot
"""
_SPECIAL = """
airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 chebyshev_polynomial_t chebyshev_polynomial_u
chebyshev_polynomial_v chebyshev_polynomial_w digamma entr erf erfc erfcx erfinv exp2 expit expm1
gammainc gammaincc gammaln hermite_polynomial_h hermite_polynomial_he i0 i0e i1 i1e
laguerre_polynomial_l legendre_polynomial_p log1p log_ndtr log_softmax logit logsumexp
modified_bessel_i0 modified_bessel_i1 modified_bessel_k0 modified_bessel_k1 multigammaln ndtr ndtri
polygamma psi round scaled_modified_bessel_k0 scaled_modified_bessel_k1
shifted_chebyshev_polynomial_t shifted_chebyshev_polynomial_u shifted_chebyshev_polynomial_v
shifted_chebyshev_polynomial_w sinc softmax spherical_bessel_j0 xlog1py xlogy zeta
"""

PURE_OPERATORS = frozenset(
    " ".join([_ELEMENTWISE, _REDUCTIONS, _MOVEMENT, _CREATION, _LAYERS, _ALGEBRA]).split()
    + [f"special_{name}" for name in _SPECIAL.split()]
)


def is_allowed(target: object) -> bool:
    """Whether a file may name this operator, such as "aten.lstm.input". Needs no PyTorch."""
    if not isinstance(target, str) or target.count(".") != 2:
        return False
    namespace, name, overload = target.split(".")
    # The `data` forms of the recurrent layers trust a packed sequence's lengths.
    unsafe = "out" in overload.lower().split("_") or overload.startswith("_") or overload == "data"
    return namespace == "aten" and name in PURE_OPERATORS and overload.isidentifier() and not unsafe
