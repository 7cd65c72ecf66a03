"""Format 3: every kind of record that a file may hold, and its fields.

These names are the format, and may not change, although the classes in memory may. A field
written `name=attribute` is kept under another name in memory, and one that ends in `?` may be
absent. To change the format, raise `VERSION` and add a step to `migrations.py`.
"""

VERSION = 3

# The fitted fields that all three estimators have.
_FITTED = """
    n_features_in_? feature_names_in_? encoding_=_encoding? chosen_? roll_=_bag_ids?
    traces_=posterior_? fitted_=_posterior? predictions_=_predictions? bag_draws_=_bag_draws?
    novelty_=_novelty?
"""

# The fields that all posteriors of the pooled model have.
_POOLED = "basis bag_terms size_scale outcome draws num_outputs mode settings findings left_out "

SCHEMA = {
    # Models. Fields that end in `_` were fitted; a recognizer also holds an unfitted model.
    "BayesianKernelMachine": """
        supervision kernel kernel_width prior num_active standardize fit_intercept pooling
        pos_label class_weight inference num_chains num_warmup num_samples thinning pool_size
        parameter_expansion hamiltonian freeze_centres distribute max_memory random_state
        progress_bar classes_? positive_index_=_positive_index? instance_proba_? inclusion_proba_?
        estimators_?
    """
    + _FITTED,
    "BayesianKernelRegressor": """
        pooling noise kernel kernel_width prior num_active standardize fit_intercept inference
        num_chains num_warmup num_samples thinning pool_size max_memory random_state progress_bar
    """
    + _FITTED,
    "BayesianKernelSurvival": """
        pooling kernel kernel_width num_active standardize inference num_chains num_warmup
        num_samples thinning max_memory random_state progress_bar
    """
    + _FITTED,
    "Encoding": "fill categories is_sparse covariates",
    "Covariate": "name category reference mean scale",
    "Roll": "ids is_kept centre_bags centre_positions fingerprints",
    "BagDraws": "stride observed log_likelihood predicted",
    "Novelty": "scaling references statistics limits labels",
    "Several": "models is_modelled base_rates is_exclusive",
    "Kernel": "function",
    "Ranks": "knots levels",
    "Scaling": "offset scale",
    # The pooled model.
    "PooledClassifier": _POOLED + "link fitted_link neighbours shifts shown",
    "PooledGrades": _POOLED + "link fitted_link neighbours shifts shown",
    "PooledRegressor": _POOLED,
    "PooledSurvival": _POOLED + "times hazards",
    "Pooled": "",
    "Basis": "kernel views columns column_means projection instances",
    "View": "standardize ranks scaling",
    "KernelSum": "centres widths amplitudes",
    "BagTerms": "kernel shift width",
    "BagKernel": "columns column_means projection left_over median_variance",
    "Shift": "mean projection",
    "SizeScale": "typical smallest largest is_sum",
    "Labels": "",
    "Classes": "",
    "Grades": "cuts",
    "Survival": "",
    "Numbers": "offset unit is_sum",
    "PooledDraws": "coefficients centre missed",
    "Coefficients": "of_functions of_linear of_bags sharpness size_power log_noise noise_power",
    "Link": "slope offset spreads base bins masses",
    "Neighbours": "weight gain lift",
    # The paper's model.
    "PaperPosterior": "settings draws pooling left_out moving share",
    "Moving": "centres num_draws r_hat",
    "OneVersusRest": "models is_modelled base_rates is_exclusive num_chains",
    "Settings": "supervision standardize kernel_width prior kernel fit_intercept ranks scaling",
    "Draws": "centres instances coefficients intercepts delta2",
    "Pooling": "method slope offset size_slope size_range",
    "Prior": "a b mu nu epsilon mu_alpha intercept_scale ceiling",
    "Constraints": "min_positive min_negative min_positive_fraction",
    "GroupStatistics": "fraction confidence",
    "NoisyThreshold": "fraction noise",
    # Models that were fitted in an earlier format.
    "AverageOfClassifiers": "components num_candidates left_out",
    "AverageOfValues": "components num_candidates left_out",
    "Component": "weight instance_weight settings draws pooling",
    "MixedClasses": "models is_modelled base_rates is_exclusive num_chains mixing",
    "Measurement": "pooling offset scale noise is_known",
    # Checkpoints.
    "Plan": "identity seed num_parallel modes fixed",
    "PooledModes": """
        basis bag_terms size_scale outcome prior settings position link neighbours left_out
    """,
    "PooledPrior": """
        log_variances is_function view_parts view_overlaps amplitude_of linear_spreads scale
        sharpness bag_amplitude size_power known_noise nugget
    """,
    "PooledState": "position centre log_likelihood",
    "FrozenState": "position log_likelihood",
    "Progress": "carry num_done record",
    "State": "latent pool coefficients intercept log_delta2 response projection",
    "Pool": "instances active columns shift sums gram",
    # Recognizers.
    "ObjectRecognizer": """
        features model inference crf working_pixels pos_label cache_dir n_jobs random_state
        progress_bar model_ features_ crf_ classes_ regions_ instance_proba_ inclusion_proba_
        working_pixels_ localizer_ overview_=_overview?
    """,
    "Localizer": "models shares base_rates",
    "Overview": "centres width coefficients intercepts",
    "SiftFeatures": "detectors descriptor regions_per_image spread root thresholds placed",
    "Sift": "upright support",
    "HarrisLaplace": "min_radius threshold alpha",
    "KadirBrady": "min_radius threshold bins",
    "LaplacianOfGaussian": "min_radius threshold max_elongation",
    "DinoV2": "weights num_patches num_components color mean projection checksum",
    "Regions": "x y radius strength",
    "CRF": """
        num_segments superpixels evidence untouched eta edge_sensitivity region_weight bias floor
        num_sweeps random_state
    """,
}


def attributes(record: str) -> dict[str, str]:
    """Map each of a record's fields to the name of its attribute in memory."""
    words = (word.rstrip("?").split("=") for word in SCHEMA[record].split())
    return {names[0]: names[-1] for names in words}


def required(record: str) -> set[str]:
    """Return the fields that a record must have."""
    return {word.split("=")[0] for word in SCHEMA[record].split() if not word.endswith("?")}
