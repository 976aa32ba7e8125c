"""Every number that the judge was tuned by, with its reason and the control that needs it.

A name says what taking its number away means. A `_GAIN` becomes 1, a `MOST_` becomes infinite, and
any other becomes 0. The control is a case whose verdict or place then gets worse: one of
`python -m benchmarks.verdicts`, or a test under `tests/`. `python -m benchmarks.ablation` finds
such cases, and with `--controls` checks those that are named here. A number that no case needs is
deleted.

Read a number as `tuning.NAME` where it is used, so that the ablation can change it.
"""

from tracediff.judge.noise.allowance import Noise

# What rounding costs, in units of eps. A `Noise` is (typical row, worst row, norm).

FLOAT32_ROUNDING = Noise(8, 12, 8)
"""What one float32 call leaves in exact inputs, since it rounds in each term of its sums.
Control: judge/test_excuses.py::test_a_batch_norm_folded_into_its_convolution"""
HALF_ROUNDING = Noise(0.5, 0.7, 0.5)
"""The same in half precision, which sums in float32 and rounds once.
Control: judge/test_allowances.py
::test_bfloat16_may_round_a_constant_but_not_be_off_by_two_in_100"""
NARROW_ROUNDING = Noise(1, 2, 0.5)
"""The same in 8 bits or fewer, in which only operands and results are held.
Control: judge/controls/test_dumps.py
::test_a_product_may_round_its_operands_and_its_result_to_eight_bits"""
HALF_KERNEL_ROUNDING = Noise(4, 12, 3)
"""What a half-precision kernel leaves, which may fuse several roundings.
Control: judge/controls/test_forward.py::test_a_kernel_may_keep_a_running_sum_in_half_precision"""
HALF_MODEL_ROUNDING = Noise(10, 40, 4)
"""What a whole model builds up in half precision.
Control: detector-logged-as-float32/correct/bfloat16"""
FLOAT32_MODEL_ERROR = Noise(5e-5, 2e-4, 5e-5)
"""The same in float32, as a relative error.
Control: judge/test_settings_that_miss.py::test_only_whole_numbers_are_step_counters"""
LEAST_FLOAT64_SHARE = 1e-3
"""The share of that left to float64, whose ports often keep a float32 constant or table.
Control: judge/controls/test_dumps.py::test_a_float64_port_may_keep_a_float32_constant"""
ARITHMETIC_ROUNDING = 4
"""What a few elementwise float32 operations leave, as in a quantiser.
Control: nvfp4-two-level-bfloat16/correct/bfloat16"""
SUM_ROUNDING = 0.3
"""A float32 sum of n terms has a relative error of this times sqrt(n), in eps.
Control: judge/controls/test_forward.py::test_a_very_wide_product_may_be_a_plain_loop"""
BIASED_SUM_ROUNDING = 0.03
"""The extra error of a float32 sum, in eps per term, when all terms have one sign.

Such terms all round the same way, so their errors do not cancel.
Control: judge/test_excuses.py::test_a_long_sum_may_lose_more_than_a_short_one"""
UNDERFLOW_GAIN = Noise(1, 4, 1)
"""Multiplies a dtype's smallest step, to give the least absolute error that is allowed.

Values near zero are rounded to that step, however small they are.
Control: judge/controls/test_dumps.py::test_small_rows_may_underflow_in_float16"""

# The three measures

DEVIATIONS = 3
"""How many standard deviations chance is allowed: in a norm, a count or one score.
Control: judge/test_allowances.py::test_an_error_that_a_chaotic_loop_has_grown_cannot_be_judged"""
LEAST_FOR_PATTERN = 8
"""The fewest elements, rows or codes in which a pattern, such as a bias, is believed.

Fewer may show any pattern by chance.
Control: judge/test_forward.py::test_a_single_result_that_cancels_to_nearly_zero_is_no_fault"""
LEAST_ELEMENTS_FOR_SCALE = 64
"""In a smaller tensor, rounding moves the norm as much as the elements.
Control: judge/controls/test_dumps.py::test_two_numbers_in_bfloat16_have_no_norm_to_check"""
MOST_JUDGED_ERROR = 0.5
"""The largest relative error at which a comparison still means something.

An allowance beyond it would pass any bug.
Control: judge/controls/test_training.py::test_a_state_that_is_lost_late_in_half_precision_fails"""
SHARE_ROUNDING = 1e-12
"""So that a share such as 7/100, times its count, is not rounded down to 6.
Control: judge/controls/test_dumps.py::test_a_share_of_a_count_is_not_rounded_down"""

# One call of the forward pass

FLOAT32_CALL_GAIN = Noise(16, 24, 16)
"""What one float32 call may make of the error that it is given.
Control: judge/controls/test_forms.py::test_a_float32_result_may_be_worked_out_another_way"""
HALF_CALL_GAIN = Noise(5, 8, 5)
"""The same in half precision, where a wider gain would hide real faults.
Control: judge/test_allowances.py
::test_code_that_cancels_may_lose_precision_but_not_be_grossly_wrong"""
BFLOAT16_SCALE_GAIN = Noise(1, 1, 0.5)
"""In bfloat16, halves the allowance for a change of norm, which would else hide real faults.
Control: llama/output-scaled-2%/bfloat16"""
CARRIED_ON = Noise(2, 2, 0)
"""The factor by which one call may grow an input error that has no known cause.

It is 0 for the norm, because a bias does not grow by chance.
Control: judge/test_allowances.py::test_an_error_that_a_chaotic_loop_has_grown_cannot_be_judged"""
MOST_ADDED_BY_CALL = Noise(0.5, 2, 0.5)
"""The most that any gain may add to the error that a call is given.
Control: judge/controls/test_quantized.py::test_two_bits_hide_no_output_of_the_wrong_sign"""
MOST_IN_ONE_ELEMENT = 0.4
"""If one element holds a larger share of the error, a change of norm is no bias.
Control: judge/controls/test_forward.py::test_the_rounding_of_one_huge_element_is_no_bias"""
MOST_CALLS_IN_MODEL = 64
"""Rounding builds up as the root of the number of calls, and this many have a whole model's.
Control: judge/controls/test_forward.py::test_rounding_builds_up_in_calls_that_were_not_recorded"""
MOST_GROWTH = 200
"""An output with this many times the error that is accounted for cannot be judged.
Control: judge/controls/test_forward.py
::test_a_fault_behind_an_error_that_has_grown_does_not_pass"""

# Code that magnifies error

COVERED_GAIN = 2
"""The magnification of error that an ordinary call's allowance already includes.

Most estimates in `conditioning.gain` are divided by it.
Control: judge/controls/test_forward.py
::test_a_norm_of_an_offset_hides_no_fault_of_twice_its_rounding"""
LEAST_FACTOR_SHARE = 0.99
"""An error with this share in its norm is one factor, for which no gain is estimated.
Control: judge/controls/test_forward.py::test_a_norm_may_magnify_the_rounding_of_a_large_offset"""
MOST_CONDITIONING = 1000
"""The largest gain that an estimate may claim. One sum cancels so far once in as many times.
Control: judge/controls/test_forward.py
::test_a_tiny_result_is_not_taken_for_a_sum_that_cancelled"""
ESTIMATE_CEILING = 32
"""An error of more eps than this is open if only such a gain allows it.
Control: judge/controls/test_forward.py::test_a_norm_may_magnify_the_rounding_of_a_large_offset"""
MOST_MAGNIFIED = Noise(0.5, 2, 0.1)
"""The largest allowance that such a gain may lead to.
Control: judge/controls/test_forward.py
::test_the_rounding_of_a_large_offset_hides_no_wrong_scale"""
LONG_SUM_GAIN = Noise(4, 8, 4)
"""On the error that a float32 sum is expected to have.
Control: judge/controls/test_forward.py
::test_a_plain_loop_over_equal_terms_rounds_them_all_one_way"""
MOST_REMAINDER_ERROR = 0.5
"""The relative tolerance within which a result's RMS must match that of `a - b` or `a + b`.

If it matches, the result is taken to be those two operands cancelling.
Control: judge/controls/test_forward.py::test_two_large_operands_need_not_have_cancelled"""
MOST_CALLS_IN_ATTENTION = 4
"""Code with more children, two of which share an input, is a residual block.
Control: judge/controls/test_forward.py::test_a_residual_block_is_not_taken_for_attention"""
LEAST_FUSED_WIDTH = 1.2
"""A projection this much wider than what follows holds queries, keys and values together.
Control: judge/controls/test_forward.py::test_a_plain_projection_is_not_taken_for_a_fused_one"""
MOST_LIVE_SHARE = 0.35
"""With fewer live elements, a ReLU's output is small beside its input's error.
Control: kernels/test_comparing.py::test_half_precision_passes_and_a_few_percent_does_not"""

# Stressed modules

SMALL_INPUT_GAIN = 4
"""On a whole model's error, for a small input, which makes a norm's eps matter.
Control: judge/controls/test_forward.py::test_a_formula_may_cancel_on_a_small_stress_input"""
LARGE_INPUT_GAIN = 16
"""The same for a large or shifted input, whose common part cancels.
Control: judge/controls/test_forward.py
::test_a_variance_in_one_pass_may_cancel_on_a_shifted_stress_input"""
SHARPER_SCORES_GAIN = 16
"""On top of that for a module with children, since a large input sharpens attention.
Control: judge/controls/test_forward.py::test_a_large_stress_input_sharpens_attention"""
HALF_STRESS_GAIN = 2
"""The most of those gains in half precision.
Control: judge/controls/test_forward.py
::test_half_precision_may_lose_digits_of_a_shifted_stress_input"""
MOST_STRESSED_SIZE_ERROR = 0.5
"""The error in the norm of an output whose choices rounding decides.
Control: replay/test_modes.py::test_stress_on_experts_in_half_precision"""

# Tensors with only a name

LEAST_ODD_SHARE = 0.25
"""Of rounded values, half use their last bit. Far fewer do on a grid such as a ramp.
Control: judge/test_widening.py::test_round_numbers_are_no_sign_of_half_precision"""
LEAST_OUTLIER_SIZE = 100
"""A channel this many times the usual one hides the error of the others.
Control: judge/test_values.py::test_one_huge_channel_does_not_hide_the_others"""
LEAST_ORDINARY_SHARE = 0.9
"""With fewer ordinary channels, the large ones are no outliers.
Control: judge/controls/test_dumps.py
::test_small_channels_among_many_large_ones_are_not_judged_alone"""
BESIDE_OUTLIERS_GAIN = 4
"""For the other channels, into which the outliers' rounding spills.
Control: judge/controls/test_dumps.py
::test_huge_channels_may_spill_their_rounding_into_the_others"""
NAMED_BACKWARD_GAIN = 4
"""What a backward pass may make of a whole model's error.
Control: judge/controls/test_dumps.py
::test_a_logged_gradient_is_allowed_more_than_its_forward_pass"""
MOST_NAMED_GRADIENT_ERROR = 0.4
"""The largest allowance that this may lead to.
Control: judge/controls/test_dumps.py::test_a_logged_gradient_in_eight_bits_may_not_be_half_lost"""

# Results

RESULT_GAIN = 4
"""Multiplies the error that is propagated through a result's operations.

It is small, because that estimate is nearly an upper bound already.
Control: judge/controls/test_forms.py::test_a_result_may_round_at_each_of_its_sums"""
LEAST_RESULT_CEILING = 1e-3
"""The floor of the caps on a result's allowance, so that no cap cuts it below this.

It is also the floor of `forward.ceiling_of_estimates`.
Control: judge/controls/test_forms.py::test_a_float32_result_may_be_worked_out_another_way"""
ORDINARY_RESULT_GAIN = 16
"""Multiplies the worst error of a result's sources, to cap the result's allowance.

An error above the cap but within the propagated estimate is inconclusive.
Control: judge/controls/test_forms.py::test_a_power_multiplies_a_results_error"""
MOST_ZERO_RESULT_SIZE = 1e-5
"""The share of its sources' size below which a result has cancelled to zero.
Control: judge/controls/test_forms.py::test_a_small_mean_in_bfloat16_is_not_taken_for_zero"""
PERCENT = 100
"""What one side may have multiplied a share by.
Control: results/test_names.py::test_a_share_may_be_in_percent"""
UNSEEN_OPERAND_SHARE = 1 / 16
"""The share of a whole model's error in an operand that each side made for itself.
Control: judge/controls/test_forms.py::test_each_side_may_work_out_a_table_for_its_result"""

# Inner values

MOST_BELOW_TOP_SCORE = 20
"""A score this far below its row's largest has no weight, as under any mask.
Control: judge/controls/test_choices.py::test_a_mask_hides_no_wrong_scores"""
LEAST_KEYS = 4
"""A row with fewer scores is mostly its mean, which a softmax ignores.
Control: judge/controls/test_choices.py::test_two_scores_are_too_few_to_judge"""
SCORE_QUANTILE = 0.25
"""The share of rows that may agree in spite of a fault, as the first positions do.
Control: judge/controls/test_choices.py::test_wrong_scores_show_though_the_first_positions_agree"""
LEAST_SCORE_ERROR = 0.15
"""A smaller error in the scores is left to the tensors after them.
Control: judge/controls/test_choices.py::test_small_scores_may_lose_digits_that_do_not_matter"""
SCORE_SCALE_ROUNDING = 0.75
"""The factor on all scores, in eps, that rounding their scale to half precision can leave.
Control: replay/test_experiments.py::test_scores_may_be_off_by_two_rounded_constants_but_no_more"""
SCORE_SCALE_SHARE = 0.5
"""The share of the scores' other error that may pass for a factor, since rows share their keys.
Control: judge/controls/test_choices.py::test_small_scores_may_lose_digits_that_do_not_matter"""
SHUFFLED_SCORES = 3
"""Rows that match in another order within this many roundings were shuffled.
Control: operations/test_inner_values.py::test_scores_may_be_computed_in_any_way"""
LEAST_TERM_ERROR = 0.035
"""A smaller error in a term may be that of a constant rounded to bfloat16.
Control: operations/test_inner_values.py::test_wrong_scores_show_where_the_output_hides_them"""
MOST_INNER_ERROR = 1.2
"""Inner values that are further apart are unrelated, and so not the same quantity.
Control: judge/controls/test_choices.py::test_many_heads_may_be_kept_in_another_order"""

# The loss

HALF_LOSS_GAIN = 2.5
"""Multiplies the logits' error, or eps if that is larger, for a half-precision loss.

It is less than one call's gain, because a mean over tokens averages errors out.
Control: judge/controls/test_training.py::test_a_mean_loss_may_be_summed_in_half_precision"""
SOFTMAX_SUM_ROUNDING = 0.25
"""What the sum over a row of logits may lose for each of them, in float32's eps.
Control: judge/controls/test_training.py
::test_a_softmax_over_a_large_vocabulary_may_be_a_plain_loop"""
FALLEN_LOSS_SHARE = 0.1
"""A loss below this share of the largest so far keeps the absolute error that it had there.
Control: judge/controls/test_training.py
::test_a_loss_that_falls_to_nothing_keeps_its_absolute_error"""

# Gradients

MOST_ERROR_RATIO = 4
"""How many times the reference's error a half-precision kernel may have, on ordinary values.
Control: judge/controls/test_forward.py
::test_a_kernel_with_many_times_the_references_error_fails"""
LEAST_FOR_ERROR_RATIO = 256
"""The fewest elements of which that ratio is more than chance.
Control: judge/controls/test_forward.py
::test_one_sum_is_too_little_to_say_which_kernel_is_less_accurate"""
ROUNDING_RMS = 12**-0.5
"""The root mean square of one rounding's error, in steps. It is the floor of that ratio.
Control: judge/controls/test_forward.py::test_a_kernel_may_round_where_the_reference_is_exact"""
KERNEL_KINKS = 1.5
"""On the root of a kernel's allowance, for the ReLUs inside it that may have crossed zero.
Control: kernels/test_backward.py::test_a_relu_that_crosses_inside_a_kernel_is_no_failure"""
KINKS = 2
"""Multiplies the square root of the forward pass's error, to give a gradient's allowance.

A forward error e flips a share e of the ReLUs, which moves a gradient by about sqrt(e).
Control: judge/controls/test_training.py::test_clamps_that_rounding_crosses_turn_a_gradient"""
CROSSED_KINKS = 4
"""On the root of the share of ReLUs that were seen to cross.
Control: judge/test_allowances.py
::test_a_relu_that_crosses_zero_may_turn_the_gradient_only_so_far"""
MOST_RECTIFIED_SHARE = 0.9
"""A tensor with a larger share of nonzero elements comes from no ReLU.
Control: judge/controls/test_training.py::test_zeros_that_rounding_makes_are_no_crossed_relus"""
BACKWARD_ROUNDING = 2
"""The least allowance of a gradient, in the eps of the coarsest call.

A backward pass may round differently even where the forward passes were identical.
Control: judge/controls/test_training.py
::test_a_backward_pass_may_round_where_the_forward_one_was_exact"""
GRADIENT_SCALE_GAIN = Noise(1, 1, 0.25)
"""Leaves a gradient's norm a quarter of its allowance. Rounding turns it, and barely resizes it.
Control: judge/controls/test_training.py::test_a_gradient_may_turn_further_than_it_may_grow"""
LOSS_TO_GRADIENT = 80
"""The gradients' error for each unit of the loss's absolute error, which shows a poor softmax.
Control: judge/controls/test_training.py
::test_a_softmax_over_a_large_vocabulary_may_be_a_plain_loop"""
MOST_SOFTMAX_ROUNDINGS = 4
"""The most of that error, in float32's eps for each logit of a row.
Control: judge/controls/test_training.py
::test_a_loss_in_half_precision_excuses_no_wrong_gradient"""
UNSEEN_FORWARD_SHARE = 1 / 8
"""The share of a whole model's error that a forward pass has if it was not recorded.
Control: judge/controls/test_training.py
::test_a_relu_may_cross_in_a_forward_pass_that_was_not_recorded"""

# Gradients that are zero but for rounding

ZERO_GRADIENT_GAIN = 16
"""Multiplies the forward error, to give the noise allowed in a gradient that should be zero.

The product is a share of the size of neighbouring gradients.
Control: keras-convnet-fit/correct/bfloat16"""
MOST_ZERO_GRADIENT_SHARE = 0.1
"""The most of that share.
Control: judge/controls/test_training.py
::test_a_small_gradient_of_a_deep_net_is_not_taken_for_noise"""
LEAST_COARSE_ERROR = 1e-4
"""From this forward error on, rounding counts as coarse.
Control: judge/controls/test_training.py::test_a_lone_bias_before_a_norm_has_a_gradient_of_noise"""
FINE_NEIGHBOUR_SHARE = 4
"""The least size assumed for a zero gradient's neighbours, in units of the median gradient.
Control: judge/controls/test_training.py::test_a_lone_bias_before_a_norm_has_a_gradient_of_noise"""
COARSE_NEIGHBOUR_SHARE = 1 / 30
"""The same where rounding is coarse, and more would cover real gradients.
Control: judge/controls/test_training.py::test_a_lone_bias_before_a_norm_has_a_gradient_of_noise"""
NAMED_ZERO_SHARE = 1 / 32
"""For a gradient with only a name: the share of its allowance, times its module's size.
Control: judge/controls/test_dumps.py::test_a_logged_gradient_may_be_noise_only_if_it_is_tiny"""
MOST_NAMED_ZERO_SHARE = 1.25e-3
"""The most of its module's size that this may be.
Control: judge/controls/test_dumps.py::test_a_logged_gradient_may_be_noise_only_if_it_is_tiny"""
NOISY_STEPS = 4
"""How many full steps such a gradient may move its weight.
Control: judge/controls/test_training.py
::test_an_evaluation_shows_the_noisy_bias_that_a_batch_norm_hid"""
LEAST_REVERSED_COSINE = 0.9
"""A gradient that is this nearly the other side's, negated, is no noise.
Control: judge/controls/test_training.py::test_a_lone_bias_before_a_norm_has_a_gradient_of_noise"""

# The optimizer's state

STATE_GAIN = 6
"""Multiplies a gradient's error, to give the allowance of its optimizer state.

Squaring doubles a relative error, and a mean of gradients may cancel.
Control: judge/test_training.py
::test_an_update_that_widens_the_weights_is_still_judged_as_an_update"""
STATE_SCALE_GAIN = Noise(1, 1, 0.5)
"""Leaves the state's norm half of that.
Control: judge/controls/test_training.py::test_a_momentum_that_is_two_percent_too_large_fails"""
STATE_ROUNDING = 2
"""What storing the state adds in each step, in its eps.
Control: judge/controls/test_training.py::test_a_state_may_be_rounded_to_bfloat16_in_every_step"""
LEAST_STATE_ERROR = 2e-4
"""The least allowance of an optimizer's state.

In float32, `1 - beta2` with beta2 = 0.999 is accurate to only four or five digits.
Control: judge/controls/test_training.py::test_an_optimizers_settings_may_have_been_rounded"""
MOST_LOST_IN_NORM = 0.2
"""The largest share of one gradient's squares that a float32 sum is taken to lose.
Control: judge/controls/test_training.py
::test_the_norm_of_a_huge_embedding_excuses_no_gross_clipping"""

# Weights and their updates

LOADING_GAIN = 8
"""On float32's eps, for a weight that was converted on its way into the port.
Control: align/test_sequences.py::test_nothing_is_compared_after_the_tokens_part"""
UPDATE_GAIN = 4
"""On the error of an element's gradient and state, for its step.
Control: replay/test_frameworks.py::test_upcast_finds_a_gelu_variant_in_bfloat16"""
LEAST_UPDATE_ERROR = 1e-4
"""The least allowance of a weight's update, as a share of its step.

In float32, Adam's bias correction `1 - 0.999**step` is about this inaccurate.
Control: judge/controls/test_training.py
::test_adams_bias_correction_may_be_worked_out_in_float32"""
UPDATE_ROUNDING = 1.5
"""What storing a weight before and after its step adds, in its eps.
Control: judge/controls/test_training.py
::test_running_statistics_take_in_the_rounding_of_half_precision"""
REVERSED_STEP_GAIN = 3
"""How many of the reference's steps a step that went the other way may be off by.
Control: replay/test_frameworks.py::test_upcast_finds_a_gelu_variant_in_bfloat16"""
LEAST_FLIPPED_SHARE = 0.02
"""The share of elements whose step may go the other way for any error at all.
Control: judge/controls/test_training.py::test_an_optimizer_that_takes_a_sign_may_flip_a_step"""
MOST_FLIPPED_SHARE = 0.25
"""The most of that share, however poor the gradient.
Control: judge/controls/test_training.py
::test_poor_gradients_excuse_no_steps_that_go_far_the_wrong_way"""
LEAST_SAMPLED_MOVES = 32
"""If fewer elements of a sample moved, the update is judged as a whole.
Control: golden/test_sketches.py::TestUpdates
::test_one_that_the_sample_misses_shows_in_the_projection"""
MOST_RUNS_REMEMBERED = 10
"""A running statistic keeps the rounding of about this many runs.
Control: judge/controls/test_training.py::test_many_micro_batches_hide_no_wrong_running_variance"""
FLOAT32_STATISTIC_SHARE = 0.25
"""The share of one call's error that enters it, which is about its momentum.
Control: train-resnet/biased-running-variance/float32"""
HALF_STATISTIC_SHARE = 0.08
"""The same in half precision, where more would hide another momentum.
Control: judge/controls/test_training.py
::test_running_statistics_take_in_the_rounding_of_half_precision"""

# Trainings that move apart

DRIFT_LAG = 3
"""Drift is measured this many steps back, so that a steady bend cannot raise its own allowance.
Control: judge/test_allowances.py
::test_losses_that_have_slowly_drifted_far_apart_cannot_be_judged"""
DRIFT_GROWTH_GAIN = 30
"""What drift may grow by in those steps.
Control: judge/test_allowances.py
::test_losses_that_have_slowly_drifted_far_apart_cannot_be_judged"""
DRIFT_IN_ROWS_GAIN = Noise(1, 4, 1)
"""On the drift, for each of the three measures.
Control: train-mlx-long/correct/bfloat16"""
LEAST_LOSS_DRIFT = 1e-3
"""What a loss may drift by after any update.
Control: judge/test_allowances.py
::test_losses_that_have_slowly_drifted_far_apart_cannot_be_judged"""
MOST_ADDED_LOSS_DRIFT = 0.1
"""The most that it may add to the drift so far, unless batches differ by more.
Control: judge/controls/test_training.py::test_a_late_loss_may_not_jump"""
LEAST_OUTPUT_DRIFT = 1e-2
"""What an output may drift by, since one flipped ReLU gives a row of weights its own step.
Control: judge/controls/test_training.py::test_a_training_drifts_once_a_relu_has_crossed"""
MOST_ADDED_OUTPUT_DRIFT = 0.3
"""The most that it may add to the drift so far.
Control: judge/test_allowances.py::test_a_chaotic_training_that_stops_learning_does_not_pass"""
EVALUATION_DRIFT = 10
"""On the weights' error in evaluation, which shows a bias that a batch norm hid in training.
Control: judge/controls/test_training.py
::test_an_evaluation_shows_the_noisy_bias_that_a_batch_norm_hid"""
MOST_RECENT_LOSSES = 16
"""Once two runs have parted, their losses agree only on average over this many batches.
Control: judge/test_allowances.py
::test_losses_that_have_slowly_drifted_far_apart_cannot_be_judged"""
MOST_JUDGED_LOSS_DRIFT = 0.25
"""Trainings whose mean losses are further apart cannot be judged.
Control: judge/test_allowances.py
::test_losses_that_have_slowly_drifted_far_apart_cannot_be_judged"""
LEAST_UPDATE_DRIFT = 1e-2
"""What an update may drift by, once any value has differed.
Control: replay/test_experiments.py
::TestAReplayOfATraining::test_targets_that_were_rounded_before_the_run_are_not_held_to_float32"""
LEAST_UPDATE_DRIFT_IF_EQUAL = 1e-3
"""The same while all have been equal to the bit, for code that first runs in a later step.
Control: judge/controls/test_training.py::test_clipping_that_begins_late_may_have_another_eps"""
MOST_DRIFT_OF_ONE_KINK = 0.2
"""What one ReLU that crosses zero may do to the update of a small net.
Control: judge/controls/test_training.py::test_an_update_that_is_half_lost_is_no_crossed_relu"""
UNRECORDED_DRIFT = 0.5
"""The largest share of its module's size that a weight may drift by in steps that were not kept.
Control: judge/controls/test_training.py::test_clipping_that_begins_late_may_have_another_eps"""
WEIGHT_DRIFT_PER_OUTPUT = 3
"""Multiplies the outputs' drift, which is then added to `UNRECORDED_DRIFT`.

Weights that are far apart may still give similar outputs.
Control: judge/controls/test_training.py
::test_weights_may_drift_far_apart_while_their_outputs_stay_alike"""

# Settings

SETTING_ROUNDING = 1e-6
"""An optimizer may keep its settings in float32.
Control: judge/controls/test_training.py::test_an_optimizers_settings_may_have_been_rounded"""
SCHEDULE_ROUNDING = 5e-3
"""The relative difference allowed between two learning rates for rounding in a schedule.

Early in a long warm-up, a float32 schedule subtracts two numbers that are nearly equal.
Control: judge/controls/test_training.py::test_a_schedule_may_be_worked_out_in_float32"""
MODULE_SETTING_ROUNDING = 0.01
"""A module may keep its eps or its dropout rate in half precision.
Control: judge/controls/test_forward.py::test_a_modules_eps_may_have_been_rounded"""
LEAST_VISIBLE_RATE = 0.01
"""A learning rate that differs by less might not have shown in the updates.
Control: judge/controls/test_training.py
::test_a_rate_that_is_a_little_off_is_not_taken_as_made_up_for"""
LEAST_VISIBLE_ROUNDINGS = 16
"""The least effect on a weight, in eps, that an optimizer's setting needs to show in updates.
Control: judge/controls/test_training.py
::test_a_decay_too_small_to_show_is_not_taken_as_done_by_hand"""

# Choices that rounding tips

LEAST_EXPECTED_TIPS = 1e-3
"""Where fewer choices are expected to tip, not even one may.
Control: operations/test_functions.py::test_a_decoding_loop_is_no_part_of_its_model"""
MOST_TIPPED_SHARE = 0.34
"""If more rows or elements differ, near ties are not the cause.
Control: judge/test_allowances.py
::test_bfloat16_may_round_a_constant_but_not_be_off_by_two_in_100"""
MOST_EXPERTS_CHOSEN = 8
"""The most experts that a router is taken to choose for a token.
Control: judge/controls/test_choices.py
::test_a_tie_among_experts_that_are_never_chosen_excuses_no_token"""
MOST_DISTINCT_SHARE = 0.6
"""A sample with a larger share of distinct values comes from no quantiser.
Control: judge/controls/test_choices.py::test_a_sketch_takes_no_clamp_for_a_quantiser"""
LEAST_QUANTIZED_STEPS = 4
"""The fewest steps across its input's range for an output to count as a quantiser's.
Control: judge/controls/test_choices.py::test_a_sketch_takes_no_sign_for_a_quantiser"""
MOST_QUIET_LOGITS_ERROR = 1e-3
"""With more error than this, a tie that no tensor shows may have tipped a token.
Control: judge/controls/test_choices.py
::test_a_tie_that_no_tensor_shows_may_part_two_generations"""

# Quantised tensors

FORMAT_GAIN = Noise(1.6, 2.5, 0.5)
"""On the error that a format implies. Rounding towards zero would double that error.
Control: quantized/test_judging.py::test_against_floats_the_format_decides"""
QUANTIZED_CALL_GAIN = Noise(4, 6, 3)
"""What one call may make of quantisation's error, which was seen to grow threefold.
Control: quantized/test_judging.py::test_an_mlx_model_against_its_float_self"""
LEAST_QUANTIZED_ERROR = 1e-3
"""A smaller error is rounding, and has rounding's gain.
Control: judge/controls/test_quantized.py
::test_equal_quantised_weights_leave_rounding_its_usual_gain"""
FLOAT_FORMAT_SHARE = 0.25
"""The error of rounding activations to a narrow float, in its eps.
Control: judge/controls/test_quantized.py::test_a_layer_may_round_its_input_to_float8"""
EXACT_TIE_SHARE = 0.04
"""The share of codes or scales that may sit on a threshold, where the input has few bits.
Control: judge/controls/test_quantized.py
::test_an_input_with_few_bits_has_many_ties_that_rounding_tips_both_ways"""
ONE_WAY_TIE_SHARE = 0.003
"""The share that the rounding of one global scale was seen to tip, all in one direction.
Control: judge/controls/test_quantized.py::test_a_reciprocal_may_tip_exact_ties_all_one_way"""
LEAST_ONE_WAY_SHARE = 0.95
"""If this share of the differing codes moved one way, they have a direction.
Control: judge/controls/test_quantized.py
::test_an_input_with_few_bits_has_many_ties_that_rounding_tips_both_ways"""
LEAST_TIES_FOR_RULE = 4
"""Fewer ties may all go one way by chance.
Control: quantized/test_judging.py::test_rounding_in_the_input_may_tip_codes_and_scales"""
REFITTED_SCALE_STEPS = 4
"""How many steps a scale may move when the code that stands for zero tips.
Control: judge/controls/test_quantized.py
::test_a_rounded_input_may_tip_the_codes_and_scales_of_many_blocks"""
MOST_LIKE_FORMATS_RATIO = 1.1
"""Two tensors of one format whose errors are further apart may have other blocks.
Control: judge/controls/test_quantized.py
::test_a_sketch_may_have_other_blocks_than_the_candidate"""
FEW_TIPPED_SHARE = 0.5
"""The share of the format's error that one value in 50 being a step off makes.
Control: nvfp4-bfloat16/correct/bfloat16 from a sketch"""
TIPPED_CODES = 4
"""Multiplies sqrt(format error * input error), to allow for codes that input noise changes.
Control: judge/controls/test_quantized.py
::test_a_rounded_input_may_tip_the_codes_and_scales_of_many_blocks"""

# The same mathematics in another form

LEAST_FORM_ERROR = 0.02
"""A weight that differs by less is rounded or wrong, and not in another form.
Control: judge/controls/test_forms.py::test_a_slightly_wrong_weight_is_in_no_other_form"""
LEAST_FUNCTION_ERROR = 0.3
"""One that is a function of the other, such as `1 + w`, differs by at least this.
Control: judge/controls/test_forms.py::test_a_wrong_gain_in_a_weak_branch_is_no_other_form"""
MOST_OF_WEIGHT_ERROR = 1 / 8
"""A result with a larger share of the weight's error may have it from that weight.
Control: judge/controls/test_forms.py
::test_a_weight_whose_error_shows_in_its_result_is_in_no_other_form"""
LEAST_LOSS_TOTAL_ERROR = 1e-4
"""Totals of micro-batches' losses that are this close are one quantity, even in float32.
Control: judge/controls/test_training.py
::test_the_losses_of_micro_batches_are_judged_by_their_total"""
LEAST_LOSS_SCALE = 64
"""A smaller factor on a loss is more likely a sum in place of a mean.
Control: judge/controls/test_training.py::test_a_sum_of_16_losses_is_no_loss_scale"""
MOST_GRADIENT_GAP_IF_DIVIDED = 0.1
"""If the gradients' norms are further apart, a divided loss was not made up for.
Control: judge/controls/test_training.py
::test_losses_that_only_one_side_divides_are_blamed_if_the_gradients_differ"""

# Modules whose boundaries differ

LEAST_BOUNDARY_DISTANCE = 0.02
"""Tensors whose samples are closer are the same quantity.
Control: judge/controls/test_forms.py
::test_a_small_fault_that_a_norm_takes_out_is_no_other_boundary"""
LEAST_BOUNDARY_SHARE = 0.25
"""Another quantity differs in at least this share of its elements.
Control: judge/controls/test_forms.py::test_a_few_wrong_rows_are_no_other_boundary"""
BOUNDARY_ROUNDING_GAIN = 4
"""On eps, for the distance within which a consumer agrees.
Control: gguf-gemma2/correct/Q8_0"""
LEAST_BOUNDARY_ROUNDING = 1e-4
"""The floor of the sample distance within which a tensor's consumer counts as agreeing.
Control: judge/controls/test_forms.py
::test_the_consumer_of_another_boundary_has_a_deep_models_rounding"""
LEAST_CLOSER = 30
"""How many times closer than the tensor itself its consumer must be.
Control: judge/controls/test_forms.py::test_a_consumer_that_only_damps_a_fault_does_not_vouch"""
LEAST_CLOSER_IN_FEW_BITS = 12
"""The same in a quantised model, in which no consumer is close.
Control: judge/controls/test_quantized.py
::test_a_consumer_that_only_damps_a_fault_does_not_vouch_in_four_bits"""
LEAST_OPEN_GATE = 5e-3
"""A smaller gate shuts its branch, so that the consumer agrees whatever the branch holds.
Control: judge/test_ledger.py::test_a_wrong_branch_behind_a_shut_gate_fails"""

# Measured noise

HALF_NOISE_GAIN = Noise(3, 4, 4)
"""On the largest error that a value had in the reference's own runs, in half precision.
Control: judge/controls/test_forward.py::test_a_baseline_allows_a_little_more_than_it_showed"""
FLOAT32_NOISE_GAIN = Noise(16, 24, 16)
"""The same in float32, where kernels round in each term of a sum, and differ more.
Control: judge/controls/test_forward.py
::test_float32_kernels_may_differ_by_many_times_the_measured_noise"""
OTHER_KERNEL_GAIN = Noise(4, 6, 1.5)
"""On one rounding, for a half-precision port whose kernels round more often than the reference's.
Control: judge/controls/test_forward.py::test_a_baseline_leaves_room_for_other_kernels"""
LEAST_CALL_GAIN = Noise(2, 3, 1.5)
"""What any call may make of the error that it is given, however little noise was measured.
Control: judge/controls/test_forward.py
::test_a_call_may_add_to_an_error_that_measured_noise_does_not_show"""

# Failures that rounding may explain

NEAR_MISS_GAIN = 1.25
"""An error within this many allowances is open, since an estimate may be off by as much.
Control: judge/controls/test_forward.py::test_an_error_just_beyond_an_estimate_is_open"""
SAME_LOGIC_GAIN = 2
"""An error within this many allowances is inconclusive if the logic is known to agree.

That is known from a float32 replay or, for an error of scale, from identical operations.
Control: judge/controls/test_forward.py
::test_a_small_bias_is_open_where_both_sides_ran_the_same_code"""
SAME_CODE_GAIN = 16
"""The same where both sides ran the same operations. Beyond it, a kernel is taken to be wrong.
Control: replay/test_experiments.py
::TestMagnifiedRounding::test_the_same_code_is_open_until_its_noise_is_measured"""
LEAST_BIAS_SHARE = 0.8
"""If this share of an error is in the norm, it is a factor, and no rounding.
Control: replay/test_experiments.py::TestATippedChoice::test_it_is_open_and_a_replay_settles_it"""

# Blame

MOST_FACTOR_SPREAD = 0.02
"""Gradients whose factors are this close are all off by one factor.
Control: judge/controls/test_training.py
::test_the_loss_is_blamed_only_for_one_large_factor_on_all_gradients"""
LEAST_LOSS_FACTOR = 0.1
"""If that factor is this far from 1, the loss is to blame.
Control: judge/controls/test_training.py
::test_the_loss_is_blamed_only_for_one_large_factor_on_all_gradients"""

# Bounds on time and memory. No verdict was tuned by these, so they have no control.

LEAST_SIZE_WITH_FILLS = 10
"""A tensor with a smaller root mean square cannot hold many fills, and is not read again."""
MOST_ELEMENTS_WITH_FILLS = 1 << 27
"""Bounds the memory that a mask of fills takes."""
LEAST_SHARE_FOR_CONDITIONING = 0.4
"""A pair that uses less of its allowance is not read again to estimate a gain."""
MOST_OPERANDS = 4
"""How many of the latest tensors are tried as the operands of a difference."""
MOST_TENSORS_FOR_TYPE = 32
"""How many tensors are read to see whether a side was widened from half precision."""
MOST_VALUES_FOR_TYPE = 256
"""How many values are read to see whether float64 holds float32."""
MOST_CHANNELS = 1 << 18
"""Bounds the memory that the search for outliers takes."""
MOST_ROWS_FOR_OUTLIERS = 16
"""How many rows are read to find the outliers."""
MOST_VALUES_SOUGHT = 256
"""Among how many of the other side's latest values of its size a result is sought."""
MOST_INNER_OPERATIONS = 100
"""How far back from a tensor an inner value is sought."""
MOST_ROWS_TRIED = 32
"""How many rows are matched against all others, to see whether they were shuffled."""
LEAST_CLIPPING_ERROR = 2e-5
"""If the gradients' norm can lose less than this, clipping's common factor is not sought."""
MOST_UPDATES_READ = 5
"""How many updates are read to find clipping's common factor, where there is no state."""
MOST_FRAMES_SEARCHED = 3
"""How many calls around a choice are searched for its scores."""
MOST_SOURCES_TRIED = 16
"""How many of the latest tensors are tried as a choice's scores, or as a quantiser's input."""
MOST_QUANTIZED_OPERANDS = 6
"""How many of a call's latest tensors it may have quantised."""
MOST_VALUES_FOR_FORM = 4096
"""How many values are read to see whether one side is a function of the other."""
