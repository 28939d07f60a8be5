"""The ATen operators that a loaded file may ask PyTorch to run.

Each computes its result from its operands alone, and checks the indices that it is given. Left
out on purpose: whatever reads files, writes to an operand, exposes unwritten or raw memory
(`empty`, `as_strided`), or trusts its indices or sizes (`_unsafe_index`, `embedding_bag`,
sparse constructors, the `native_` and backward kernels).
"""

_ELEMENTWISE = """
abs acos acosh add addcdiv addcmul angle asin asinh atan atan2 atanh bitwise_and bitwise_left_shift
bitwise_not bitwise_or bitwise_right_shift bitwise_xor __and__ __lshift__ __or__ __rshift__ __xor__
ceil celu clamp clamp_max clamp_min clip complex conj conj_physical _conj copysign cos cosh deg2rad
digamma div elu eq erf erfc erfinv exp exp2 expm1 fix floor floor_divide fmax fmin fmod frac ge gelu
gt hardshrink hardsigmoid hardswish hardtanh heaviside hypot imag isclose isfinite isin isinf isnan
le leaky_relu lerp lgamma log log10 log1p log2 log_sigmoid logaddexp logical_and logical_not
logical_or logical_xor logit lt masked_fill maximum minimum mish mul nan_to_num ne neg polar pow
prelu rad2deg real reciprocal relu relu6 remainder round rsqrt rsub selu sgn sigmoid sign signbit
silu sin sinc sinh softplus softshrink special_erfc special_expm1 special_log1p sqrt square sub tan
tanh threshold trunc where xlogy
"""
_REDUCTIONS = """
all amax amin aminmax any argmax argmin argsort bincount bucketize count_nonzero cummax cummin
cumprod cumsum histc kthvalue linalg_norm linalg_vector_norm log_softmax _log_softmax logcumsumexp
logsumexp max mean median min mode msort nanmean nanmedian nansum norm prod quantile searchsorted
softmax _softmax sort std std_mean sum topk trace unique_consecutive unique_dim _unique2 var
var_mean
"""
_MOVEMENT = """
alias argwhere cat chunk clone col2im constant_pad_nd contiguous copy diag diag_embed diagonal
diagonal_scatter diff embedding expand expand_as flatten flip gather im2col index index_add
index_copy index_fill index_put index_select masked_scatter masked_select narrow nonzero
nonzero_numpy one_hot pad permute pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d
reflection_pad3d repeat repeat_interleave replication_pad1d replication_pad2d replication_pad3d
reshape roll rot90 scatter scatter_add scatter_reduce select select_scatter slice slice_scatter
split split_with_sizes squeeze stack t take take_along_dim tensor_split to _to_copy transpose tril
triu type_as unbind unflatten unfold unsqueeze view view_as_complex view_as_real
"""
_CREATION = """
bernoulli blackman_window eye full full_like hamming_window hann_window linspace logspace
multinomial new_full new_ones new_zeros normal ones ones_like rand rand_like randint randn
randn_like randperm scalar_tensor tril_indices triu_indices zeros zeros_like
"""
_LAYERS = """
adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
affine_grid_generator alpha_dropout avg_pool1d avg_pool2d avg_pool3d batch_norm bilinear conv1d
conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution cosine_similarity
cross_entropy_loss dropout feature_dropout grid_sampler group_norm gru gru_cell instance_norm
l1_loss layer_norm linear lstm lstm_cell max_pool1d max_pool1d_with_indices max_pool2d
max_pool2d_with_indices max_pool3d max_pool3d_with_indices max_unpool2d max_unpool3d mse_loss
pairwise_distance rnn_relu rnn_relu_cell rnn_tanh rnn_tanh_cell scaled_dot_product_attention
upsample_bicubic2d _upsample_bicubic2d_aa upsample_bilinear2d _upsample_bilinear2d_aa
upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact3d
upsample_trilinear3d
"""
_ALGEBRA = """
addmm baddbmm bmm cdist cross det dot einsum fft_fft fft_fft2 fft_fftn fft_fftshift fft_ifft
fft_ifft2 fft_ifftn fft_ifftshift fft_irfft fft_irfft2 fft_irfftn fft_rfft fft_rfft2 fft_rfftn
inverse istft kron linalg_cholesky linalg_cross linalg_det linalg_eigh linalg_inv linalg_matrix_exp
linalg_pinv linalg_qr linalg_solve linalg_svd matmul mm mv outer stft tensordot
"""

PURE_OPERATORS = frozenset(
    " ".join([_ELEMENTWISE, _REDUCTIONS, _MOVEMENT, _CREATION, _LAYERS, _ALGEBRA]).split()
)


def is_allowed(target: object) -> bool:
    """Whether a file may name this operator, such as "aten.lstm.input". Needs no PyTorch."""
    if not isinstance(target, str) or target.count(".") != 2:
        return False
    namespace, name, overload = target.split(".")
    # The `data` forms of the recurrent layers trust a packed sequence's lengths.
    unsafe = "out" in overload.lower().split("_") or overload.startswith("_") or overload == "data"
    return namespace == "aten" and name in PURE_OPERATORS and overload.isidentifier() and not unsafe
