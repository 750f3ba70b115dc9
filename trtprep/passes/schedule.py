"""Every pass, in the order in which it runs. A pass that is not for the target, or that --skip names, is left out."""

from __future__ import annotations

from trtprep.passes.branches.flatten import flatten_branches
from trtprep.passes.branches.kept import check_kept_branches
from trtprep.passes.branches.trims import gather_trims
from trtprep.passes.decoders.growing_lists import bound_growing_lists
from trtprep.passes.decoders.growing_tensors import bound_growing_tensors, mask_counter_sizes
from trtprep.passes.decoders.last_append import append_at_every_step
from trtprep.passes.definitions import IfChanged, Step, UntilSettled, UsersRewrites, passes_in
from trtprep.passes.lengths.analysis import pad_varying_lengths
from trtprep.passes.loops import lanes, last_write, lists, maps, static_lists, unroll
from trtprep.passes.lowerings import (
    arithmetic,
    audio,
    bits,
    branches,
    complex_numbers,
    convolution,
    counter_sizes,
    cumulative,
    diagonals,
    division,
    dynamic_slices,
    gelu,
    gradients,
    indices,
    integers,
    layer_norm,
    loops,
    matrices,
    nms,
    normalisation,
    padding,
    partitions,
    products,
    quantisation,
    ranking,
    recurrent,
    resize,
    scatters,
    segments,
    selects,
    size_rounding,
    special,
    tensorrt8,
    trained_ranges,
    types,
    warps,
    windows,
)
from trtprep.passes.lowerings.lists import make_lists_dense
from trtprep.passes.lowerings.loop_sizes import hoist_loop_sizes
from trtprep.passes.lowerings.reshapes import name_squeezed_axes, reshape_empty_tensors
from trtprep.passes.rewrites import (
    addn,
    batch_norm,
    colour,
    constants,
    cudnn,
    dead_branches,
    debug_ops,
    dropout,
    duplicates,
    fused_cells,
    identities,
    moving_statistics,
    no_ops,
    preprocessing,
    randomness,
    reshapes,
    uint8_cast,
    unread_inputs,
    unused_results,
    updates,
)
from trtprep.passes.sparse.expand import expand_sparse_ops

_SIMPLIFY = [
    identities.remove_identities,
    constants.fold_constants,
    dead_branches.remove_dead_branches,
    no_ops.remove_no_ops,
    reshapes.simplify_reshapes,
    duplicates.merge_duplicates,
]
_BATCH_LOOPS: list[Step] = [
    *_SIMPLIFY,
    UsersRewrites(),  # they see a simplified graph, and what they leave in a loop's body can still be batched
    colour.expand_colour_ops,
    fused_cells.expand_fused_cells,
    cudnn.expand_cudnn_rnn,
    last_write.read_last_output_from_state,
    unused_results.drop_unused_results,
    lists.simplify_lists,
    static_lists.resolve_static_lists,
    maps.batch_map_loops,
]

# The result is still a TensorFlow graph. It is the same for every target.
REWRITE_STAGE: list[Step] = [
    # Until the updates are dropped the nodes are the user's own, so a change of meaning can be stated on their file.
    UntilSettled(
        [
            identities.remove_identities,
            debug_ops.remove_debug_ops,
            dead_branches.remove_dead_branches,
            unused_results.drop_unused_results,
        ]
    ),
    UntilSettled([moving_statistics.use_moving_statistics, dropout.bypass_dropout]),
    randomness.refuse_randomness,  # once its updates are dropped, a seed that moves on would look constant
    UntilSettled([updates.drop_updates]),
    UntilSettled(_BATCH_LOOPS),
    # Only a loop that can't be batched is unrolled. The loop around it may then be a map.
    UntilSettled([unroll.unroll_loops, *_BATCH_LOOPS]),
    UntilSettled(
        [uint8_cast.hoist_uint8_cast, preprocessing.fold_preprocessing, batch_norm.fold_batch_norm, *_SIMPLIFY]
    ),
    UntilSettled([addn.unbatch_addn_constants]),
    unread_inputs.drop_unread_scalars,
]

_TIDY = [constants.fold_constants, no_ops.remove_no_ops, reshapes.simplify_reshapes, duplicates.merge_duplicates]
_FUSIONS = [layer_norm.fuse_layer_norms, gelu.fuse_gelus]

# This runs on a copy of the graph. It leaves only the ops that the export maps, and those that it must refuse.
EXPORT_STAGE: list[Step] = [
    UntilSettled([name_squeezed_axes]),  # first, since the others need to know ranks
    UntilSettled([IfChanged([gradients.resolve_broadcast_axes, gradients.expand_gradients], then=_TIDY)]),
    IfChanged([nms.split_combined_nms], then=_TIDY),
    IfChanged([append_at_every_step], then=[unused_results.drop_unused_results, *_TIDY]),
    IfChanged([bound_growing_lists], then=_TIDY),
    IfChanged([bound_growing_tensors], then=_TIDY),
    UntilSettled([IfChanged([expand_sparse_ops], then=_TIDY)]),
    IfChanged(
        [pad_varying_lengths],
        then=[
            lanes.fold_fills,
            *_TIDY,
            IfChanged([lanes.batch_lanes], then=_TIDY),
            nms.join_suppressions,
            # With fixed shapes, a loop over the images may have become a map.
            UntilSettled([*_SIMPLIFY, lists.simplify_lists, maps.batch_map_loops]),
        ],
    ),
    UntilSettled(
        [
            IfChanged(
                [counter_sizes.unroll_counter_sizes, counter_sizes.unroll_with_guards],
                then=[UntilSettled([*_SIMPLIFY, lists.simplify_lists, maps.batch_map_loops])],
            )
        ]
    ),
    IfChanged([mask_counter_sizes], then=_TIDY),
    # These need the dtypes that the model was written with.
    IfChanged(
        [
            nms.trim_suppression,
            complex_numbers.split_complex_numbers,
            bits.read_sign_bits,
            bits.expand_bitwise_ops,
            size_rounding.count_float_ranges,
            size_rounding.round_sizes_exactly,
        ],
        then=_TIDY,
    ),
    types.carry_in_wider_types,
    IfChanged([nms.lower_suppression], then=_TIDY),
    loops.refuse_growing_loops,
    UntilSettled([IfChanged([flatten_branches], then=_TIDY)]),
    IfChanged([gather_trims], then=_TIDY),
    IfChanged([hoist_loop_sizes], then=_TIDY),
    IfChanged(
        [recurrent.fuse_recurrent_cells, loops.flatten_carries, loops.keep_loops, make_lists_dense],
        then=_TIDY,
    ),
    # These match several nodes, so they come before any of those is taken apart.
    IfChanged(
        [
            convolution.merge_dilation,
            convolution.merge_padding,
            partitions.select_instead_of_stitch,
            scatters.pin_lengths,
            *_FUSIONS,
            trained_ranges.keep_trained_ranges,
        ],
        then=_TIDY,
    ),
    # Keras 2's layer normalisation is a batch norm, and shows as one only once that is written out.
    IfChanged([normalisation.expand_batch_norm], then=[*_TIDY, IfChanged(_FUSIONS, then=_TIDY)]),
    # These take one op each. They repeat, so that each may use ops which another lowers.
    UntilSettled(
        [
            IfChanged(
                [
                    tensorrt8.widen_for_tensorrt_8,
                    tensorrt8.integers_for_tensorrt_8,
                    tensorrt8.expand_for_tensorrt_8,
                    convolution.expand_convolutions,
                    convolution.pad_open_sizes,
                    resize.resize_by_matrices,
                    resize.resize_by_gathers,
                    resize.resize_by_blending,
                    resize.blend_open_sizes,
                    warps.warp_by_gathers,
                    warps.crop_by_gathers,
                    windows.gather_patches,
                    windows.pool_by_gathers,
                    padding.pad_by_gathers,
                    padding.pad_in_loops,
                    normalisation.expand_batch_norm,
                    normalisation.reshape_leading_bias,
                    normalisation.expand_wide_lrn,
                    normalisation.widen_softmax,
                    normalisation.expand_cross_entropy,
                    quantisation.expand_fake_quant,
                    quantisation.expand_quantise_and_dequantise,
                    audio.expand_audio_features,
                    dynamic_slices.expand_dynamic_slices,
                    matrices.eliminate,
                    diagonals.expand_diagonals,
                    products.normalise_einsum,
                    products.multiply_integers,
                    products.expand_sparse_products,
                    partitions.partition_by_gathers,
                    partitions.stitch_by_gather,
                    scatters.update_by_scatter,
                    scatters.scatter_by_segments,
                    scatters.count_by_segments,
                    segments.count_sorted_segments,
                    segments.reduce_segments,
                    cumulative.accumulate_by_doubling,
                    ranking.expand_rank_queries,
                    ranking.expand_searches,
                    ranking.split_large_top_k,
                    ranking.widen_arg_max,
                    indices.expand_index_ops,
                    indices.flatten_batched_gathers,
                    indices.reverse_leading_axes,
                    indices.split_by_slices,
                    indices.slice_by_gathers,
                    special.expand_special_functions,
                    arithmetic.expand_composites,
                    integers.expand_integer_ops,
                    integers.shuffle_integers,
                    division.expand_division,
                    selects.broadcast_selects,
                    flatten_branches,
                    gather_trims,
                    branches.hoist_fills,
                    loops.keep_loops,
                ],
                then=_TIDY,
            )
        ]
    ),
    IfChanged([recurrent.reverse_at_least_one_step], then=_TIDY),
    reshape_empty_tensors,  # last, since tidying would put a -1 back
    check_kept_branches,
]

REWRITES = passes_in(REWRITE_STAGE)
LOWERINGS = [each for each in passes_in(EXPORT_STAGE) if each not in REWRITES]
