"""Which metrics are plotted, and under which heading: in the report and in wandb's workspace alike."""

# A panel lists the metrics that share its axes.
SECTIONS: dict[str, list[tuple[str, ...]]] = {
    "Training": [
        ("train/loss", "validation/loss"),
        ("train/reward", "validation/reward"),
        ("train/accuracy", "validation/accuracy"),
        ("train/rewards_chosen_mean", "train/rewards_rejected_mean"),
        ("train/grad_norm",),
        ("train/lr",),
        ("train/kl_penalty",),
        ("train/approx_entropy",),
        ("train/mean_gen_tokens_per_sample",),
        ("train/truncation_rate", "train/zero_variance_groups"),
    ],
    "Numerics": [
        ("train/ref_logprob_max_abs_diff",),
        ("train/token_mult_prob_error",),
        ("train/gen_kl_error", "train/policy_kl_error"),
        ("train/sampling_importance_ratio",),
        ("train/refit_logprob_max_abs_error", "train/refit_logprob_mean_abs_error"),
        ("train/refit_mismatched_tensors",),
        ("train/unchanged_weight_fraction",),
        ("train/fp8_saturation/input", "train/fp8_saturation/gradient"),
    ],
    "Speed": [
        ("timing/train/total_step_time",),
        ("timing/train/forward", "timing/train/backward", "timing/train/reference_forward", "timing/train/optimizer"),
        ("timing/train/generation", "timing/train/refit"),
        ("performance/tokens_per_sec",),
        ("performance/utilization",),
        ("performance/peak_memory_mib",),
    ],
}
