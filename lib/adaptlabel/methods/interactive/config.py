"""Hyperparameters of the default method.

Distances are in pixels of the network's input, so that they scale with the anatomy that a model was trained for.
Dice values are fractions from 0 to 1.
"""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from adaptlabel.methods.base import MethodConfig
from adaptlabel.utils.config import BaseConfig

Fraction = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Count = Annotated[int, Field(ge=1)]
Temperature = Annotated[float, Field(ge=0.02)]  # A lower value overflows float32 in the ensemble's weights.
MomentDecay = Annotated[float, Field(ge=0, lt=1)]

AblationComponent = Literal[
    "intensity_curves",
    "bias_field",
    "trainable_adapter",
    "prequential_scores",
    "component_filter",
    "pseudo_labels",
    "region_growing",
    "residual_field",
    "replay",
]


class PointWeightingConfig(BaseConfig):
    """How nearby annotated points share their weight, so that a painted slice does not outweigh a click."""

    cell_size: Count = Field(default=8, description="Side of the in-plane grid cells, in pixels.")
    exponent: Fraction = Field(default=0.75, description="A point in a cell of n points has weight n^-exponent.")


class EnsembleConfig(BaseConfig):
    """The prediction before any annotation."""

    prediction_temperature: Temperature = Field(
        default=0.03, description="Softmax temperature of the members' scores in the served prediction, in Dice."
    )
    neighbor_distance: Positive = Field(default=4, description="Distance between the compared slices, in pixels.")
    dice_smoothing: Positive = Field(
        default=25, description="Added to the denominator of the inter-slice Dice, in half-resolution pixels."
    )
    min_mean_interslice_dice: Fraction = Field(
        default=0.65, description="Intensity curves are tried if no member's mean inter-slice Dice reaches this."
    )
    min_class_interslice_dice: Fraction = Field(
        default=0.4875, description="They are also tried if, for one class, no member's inter-slice Dice reaches this."
    )
    max_judged_class_count: Count = Field(
        default=16, description="Only this many of the best classes judge a scan, which may lack most of a model's."
    )
    curve_penalty: Fraction = Field(
        default=0.03, description="Subtracted from a curve's score, since the best of eight may be chance, in Dice."
    )
    min_interslice_dice: Fraction = Field(
        default=0.3, description="A member may replace the source from this inter-slice Dice over k classes, plus:"
    )
    interslice_dice_margin: NonNegative = Field(
        default=0.4, description="This over the square root of k, since few classes are often consistent by chance."
    )
    min_annotation_margin: Fraction = Field(
        default=0.2, description="It also may if it exceeds the source by this margin on annotated points."
    )
    min_class_gain: Fraction = Field(
        default=0.2, description="The scan's statistics also may if they raise classes' inter-slice Dice by this."
    )
    min_gained_class_count: Count = Field(default=2, description="How many such classes that takes.")
    min_gain_ratio: Positive = Field(
        default=2.5, description="A member with bias field correction is added if the gain varies by this factor."
    )
    curve_selection_confidence: Fraction = Field(
        default=0.75, description="The first annotations choose the curve if the initial mask's confidence is lower."
    )
    annotation_score_weight: Fraction = Field(
        default=0.5, description="Weight of each member's Dice on them in that choice."
    )
    adapted_search_weight: Positive = Field(
        default=4, description="Weight of the adapted network in the search heatmap. Other members have 1."
    )


class PrequentialConfig(BaseConfig):
    """How annotations score the predictions that were made before them."""

    decay_factor: Fraction = Field(default=0.6, description="Factor on earlier cases' scores, per case.")
    chance_score: Fraction = Field(
        default=0.5, description="Lower Dice is raised to this: clicks on errors only make every member score so low."
    )
    score_bias_scale: Fraction = Field(default=0.5, description="Factor from a score margin to an ensemble score.")
    prior_case_count: Positive = Field(default=0.25, description="Pseudo-count that shrinks margins to 0, in cases.")
    full_weight_point_count: Positive = Field(
        default=8, description="Total point weight from which a case counts fully, in clicks."
    )
    background_weight: Fraction = Field(default=0.25, description="Weight of a true negative. A true positive has 2.")
    min_win_margin: Fraction = Field(
        default=0.02, description="The adapted network wins a case if its Dice exceeds the source weights' by this."
    )
    min_win_count: Positive = Field(
        default=3, description="After this many wins in a row, it runs alone on scans where it is consistent."
    )


class ComponentConfig(BaseConfig):
    """When a connected component is removed."""

    small_size_fraction: Fraction = Field(
        default=0.25, description="A component under this fraction of its class's largest one is small."
    )
    rejections_per_confirmation: NonNegative = Field(
        default=4, description="Small components are filtered once rejections exceed this multiple of confirmations."
    )
    rejection_margin: NonNegative = Field(default=2, description="Further rejections that this takes.")
    retained_probability: Fraction = Field(
        default=0.99, description="Once a small component was confirmed, those that reach this probability are kept."
    )
    core_window: tuple[Count, Count, Count] = Field(
        default=(3, 13, 13), description="Window of the mean filter that measures depth, in slices and pixels."
    )
    core_depth_fraction: Fraction = Field(default=0.85, description="Fraction of the greatest depth that is the core.")
    min_separation: tuple[Count, Count, Count] = Field(
        default=(2, 8, 8), description="Distance on any axis that separates two locations, in slices and pixels."
    )
    min_separation_fraction: Fraction = Field(default=0.25, description="The same, as a fraction of the extent.")
    min_covered_fraction: Fraction = Field(
        default=0.5, description="Contradicted fraction of a component's voxels that rejects it."
    )
    min_location_count: Count = Field(default=2, description="Contradicted locations that reject a large component.")
    confident_min_location_count: Count = Field(default=3, description="The same in a prediction of high confidence.")
    filter_logit_margin: Positive = Field(
        default=1, description="How far below the background a filtered component's logits are set."
    )
    suppression_logit_margin: Positive = Field(
        default=20, description="The same for a rejected component or a suppressed class."
    )


class ClassStatusConfig(BaseConfig):
    """Thresholds on the confidence of a class, which is its soft Dice with the smoothed probabilities."""

    temperature: Positive = Field(default=1.5, description="Softmax temperature of those probabilities.")
    low_confidence: Fraction = Field(default=0.4, description="Below this, the network does not detect a class.")
    medium_confidence: Fraction = Field(default=0.6, description="Below this, queries search for a class's interior.")
    high_confidence: Fraction = Field(default=0.8, description="From this on, a prediction is presumed right.")
    max_rejection_count: Count = Field(default=3, description="Rejected rounds after which a class is not queried.")
    rejected_size_fraction: Fraction = Field(
        default=2 / 3, description="Rejected fraction of a class's voxels at which the class counts as rejected."
    )
    min_interslice_dice: Fraction = Field(
        default=0.42, description="A scan on which no member reaches this inter-slice Dice is out of distribution."
    )
    max_confirmed_fraction: Fraction = Field(
        default=0.5, description="It is not, once annotations confirm more than this fraction of the classes."
    )
    converged_mask_change: Fraction = Field(
        default=0.04, description="1 - Dice between two rounds' masks under which no more queries are needed."
    )
    min_converged_cell_count: Count = Field(default=12, description="Annotated cells that this takes too.")


class ValidationConfig(BaseConfig):
    """Checks on what a case may change for later cases."""

    min_interslice_dice: Fraction = Field(
        default=0.65, description="Annotations can conflict only with a prediction of at least this inter-slice Dice."
    )
    min_class_confidence: Fraction = Field(default=0.7, description="And only in classes of at least this confidence.")
    min_conflict_location_count: Count = Field(default=2, description="Relabeled locations that make a conflict.")
    max_held_back_count: int = Field(
        default=2, ge=0, description="After this many conflicting cases in a row, further ones are learned."
    )
    max_dice_loss: Fraction = Field(
        default=0.05, description="Replay is discarded if it lowers the Dice on the oldest and newest case by more."
    )


class DiceEstimateConfig(BaseConfig):
    """When a mask's confidence is reported as an estimate of its Dice."""

    min_confidence: Fraction = Field(default=0.8, description="The least mean confidence of the classes in the mask.")
    min_class_confidence: Fraction = Field(default=0.6, description="The least confidence of each.")
    min_case_weight: Positive = Field(
        default=1.5, description="Decayed count of annotated cases from which a mask without annotations gets one."
    )
    min_served_score: Fraction = Field(default=0.55, description="The least prequential Dice of their initial masks.")


class AcquisitionConfig(BaseConfig):
    """Where the queries go."""

    strategy: Literal["expected-error", "ripu"] = Field(
        default="expected-error", description="ripu asks as ODES does. Of the other options, it uses only patch_size."
    )
    ripu_slice_percent: Annotated[float, Field(gt=0, le=100)] = Field(
        default=10, description="Percent of the slices that ripu asks about, the most shifted by BN-KL."
    )
    ripu_view_count: Count = Field(default=6, description="Augmented views of each slice for that ranking.")
    patch_size: Count = Field(default=5, description="Side of a query patch, in voxels. An even value acts as odd.")
    max_class_count: Count = Field(default=8, description="A round asks about at most this many classes, the neediest.")
    neighbor_distance: Positive = Field(default=4, description="Distance to the neighboring slices, in pixels.")
    neighbor_weight: Fraction = Field(default=0.3, description="Weight of those slices in the smoothed probabilities.")
    probability_window: Count = Field(default=3, description="Mean filter on probabilities, in half-resolution pixels.")
    error_window: Count = Field(default=7, description="Mean filter on expected errors, in half-resolution pixels.")
    search_neighbor_weight: Fraction = Field(
        default=0.5, description="Weight of neighboring slices in the score of an undetected class."
    )
    search_probability: Fraction = Field(default=0.5, description="Peak probability of a class that is searched for.")
    query_sigma: Positive = Field(default=11, description="Sigma of the suppression around a query, in pixels.")
    annotation_sigma: Positive = Field(default=9.6, description="Sigma of the discount around annotations, in pixels.")
    annotation_discount: NonNegative = Field(default=1, description="Log discount per unit of annotation density.")
    max_annotation_density: Positive = Field(default=2, description="Limit of that density, in clicks.")
    exclusion_sigma: Positive = Field(default=1.5, description="Sigma of the exclusion around annotations, in pixels.")
    exclusion_amplitude: Positive = Field(default=3, description="Its peak, before clipping at 1.")
    detection_probability: Fraction = Field(
        default=0.75, description="An undetected class with a lower peak probability gets a full query quota."
    )
    quota_fraction: Fraction = Field(default=0.5, description="Other classes' quota, as a fraction of an equal split.")


class ResidualFieldConfig(BaseConfig):
    """The smooth offsets to the logits. Their prior is the sum of a short and a long Gaussian kernel."""

    short_sigma: Positive = Field(default=10, description="Sigma of the short kernel, in pixels. Its variance is 1.")
    long_sigma: Positive = Field(default=25, description="Sigma of the long kernel, in pixels.")
    long_variance: NonNegative = Field(default=0.4, description="Variance of the long kernel, in squared logits.")
    annotation_weight: Positive = Field(default=4, description="Weight of a click's log-likelihood.")
    max_density_ratio: Positive = Field(
        default=10, description="Points are one-sided where foreground and background differ by this factor."
    )
    max_one_sided_density: Positive = Field(
        default=8, description="One-sided points lose weight where their kernel density exceeds this, in clicks."
    )
    iteration_count: Count = Field(default=60, description="Fixed-point iterations of the fit.")
    max_point_count: Count = Field(default=2000, description="Annotated points that are fitted.")
    max_class_count: Count = Field(default=12, description="Classes that get a field: those with the largest errors.")


class RegionGrowingConfig(BaseConfig):
    """Pseudo-labels for a class that the network does not detect."""

    radius: Positive = Field(default=16, description="Greatest distance from the annotated points, in pixels.")
    intensity_tolerance: Positive = Field(default=0.5, description="In standard deviations of the body's intensity.")
    max_seed_count: Count = Field(default=64, description="Regions grown per round.")
    dilation_count: Count = Field(default=2, description="Dilation after the erosion by one pixel, in pixels.")
    loss_weight: NonNegative = Field(
        default=4, description="Extra loss weight of a region, which is small and surrounded by background."
    )


class FineTuningConfig(BaseConfig):
    """One round of training on one case."""

    step_count: Count = Field(default=32, description="Greatest number of optimizer steps per round.")
    full_step_uncertainty: Positive = Field(default=0.4, description="1 - confidence from which all of them are taken.")
    min_step_fraction: Fraction = Field(default=0.5, description="Fraction of them that is taken at high confidence.")
    large_weight_count: Count = Field(default=5_000_000, description="A 3D network with this many weights is large.")
    max_pass_count: Positive = Field(
        default=20, description="A large network's steps cost at most this many forward passes over the scan."
    )
    min_step_count: Count = Field(default=8, description="It still takes this many steps.")
    batch_size: Count = Field(default=4, description="Slices per step of a 2D network. A 3D network takes one window.")
    learning_rate: Positive = Field(default=1e-3, description="Adam's learning rate for most kernels.")
    early_learning_rate: Positive = Field(default=3e-3, description="The same for the first kernels.")
    adapter_learning_rate: Positive = Field(default=5e-3, description="The same for the input adapter.")
    early_layer_count: Count = Field(default=4, description="How many kernels are the first.")
    norm_learning_rate: Positive = Field(default=1e-2, description="The same for normalization layers and biases.")
    betas: tuple[MomentDecay, MomentDecay] = Field(default=(0.8, 0.99), description="Adam's moment decay factors.")
    full_rate_uncertainty: Positive = Field(default=0.3, description="1 - confidence from which rates are not scaled.")
    min_learning_rate_scale: Fraction = Field(default=0.3, description="Factor on the rates at high confidence.")
    annotation_weight: Positive = Field(default=1000, description="Loss weight of a click, in pseudo-labeled pixels.")
    pseudo_label_mask_sigma: Positive = Field(
        default=12, description="Sigma of the area without pseudo-labels around a contradicting point, in pixels."
    )
    pseudo_label_mask_amplitude: Positive = Field(default=2, description="Its peak per click, before clipping at 1.")
    contradiction_error: Fraction = Field(
        default=0.5, description="A point contradicts the prediction if 1 - its class's probability exceeds this."
    )
    pseudo_label_blend: NonNegative = Field(
        default=0.7, description="Weight of the pseudo-labels in the served probabilities. The network has 1."
    )
    neighbor_weight: Fraction = Field(default=0.2, description="Weight of the adjacent slices in them.")
    warp_magnitude: Fraction = Field(default=0.05, description="Magnitude of the random affine transform.")
    jitter_magnitude: Fraction = Field(default=0.1, description="Magnitude of the random contrast and brightness.")
    base_point_priority: Positive = Field(default=0.2, description="Added to a point's error when slices are sampled.")
    base_slice_priority: Positive = Field(
        default=0.05, description="Fraction of the mean priority that all slices get."
    )
    max_border_distance: Positive = Field(default=2, description="How far outside a patch a point counts, in pixels.")
    max_point_count: Count = Field(default=100_000, description="Annotated points used per round.")


class ReplayConfig(BaseConfig):
    """How a case changes the weights that serve later cases."""

    weight_update_fraction: Fraction = Field(
        default=0.4, description="Fraction of a case's weight change that later cases get before replay."
    )
    step_count: Count = Field(default=100, description="Greatest number of optimizer steps after a case.")
    export_step_count: Count = Field(default=400, description="Steps that remove the input adapter for an export.")
    export_fade_fraction: Annotated[float, Field(gt=0, le=1)] = Field(
        default=0.4, description="Fraction of those steps over which the adapter fades out."
    )
    export_learning_rate: Positive = Field(default=3e-3, description="AdamW's learning rate for them.")
    min_step_fraction: Fraction = Field(default=0.4, description="Fraction of those steps that is always taken.")
    full_step_error: Positive = Field(default=0.15, description="1 - Dice on the newest case that takes all steps.")
    batch_size: Count = Field(default=8, description="Slices per step of a 2D network. A 3D network takes one window.")
    learning_rate_per_error: Positive = Field(default=0.01, description="AdamW's learning rate per unit of 1 - Dice.")
    min_learning_rate: Positive = Field(default=1e-3, description="Its lower limit.")
    max_learning_rate: Positive = Field(default=4e-3, description="Its upper limit.")
    betas: tuple[MomentDecay, MomentDecay] = Field(default=(0.9, 0.99), description="AdamW's moment decay factors.")
    recent_case_count: Count = Field(default=10, description="How many of the newest cases are replayed.")
    older_case_count: int = Field(default=2, ge=0, description="How many random older cases are added.")
    max_voxel_count: Count = Field(
        default=150_000_000,
        description="Cases are thinned out to this many voxels of the network's grid, 5 bytes each.",
    )
    newest_case_weight: Fraction = Field(default=0.2, description="Fraction of the steps reserved for the newest case.")
    warp_magnitude: Fraction = Field(default=0.12, description="Magnitude of the random affine transform.")
    shading_magnitude: Fraction = Field(default=0.3, description="Magnitude of the random log gamma and bias field.")
    bias_field_size: Count = Field(default=4, description="Control points of the bias field along each axis.")
    foreground_stride: Count = Field(default=4, description="Spacing of patch centers in the foreground, in pixels.")
    background_stride: Count = Field(default=32, description="Spacing of patch centers elsewhere, in pixels.")


class InteractiveConfig(MethodConfig):
    """All hyperparameters of the default method. An option is written `GROUP.NAME`."""

    point_weighting: PointWeightingConfig = Field(default=PointWeightingConfig(), description="Annotation weights.")
    ensemble: EnsembleConfig = Field(default=EnsembleConfig(), description="The initial prediction.")
    prequential: PrequentialConfig = Field(default=PrequentialConfig(), description="The members' running scores.")
    components: ComponentConfig = Field(default=ComponentConfig(), description="Removal of connected components.")
    class_status: ClassStatusConfig = Field(default=ClassStatusConfig(), description="Confidence thresholds.")
    acquisition: AcquisitionConfig = Field(default=AcquisitionConfig(), description="Query selection.")
    residual_field: ResidualFieldConfig = Field(default=ResidualFieldConfig(), description="Local fit to annotations.")
    region_growing: RegionGrowingConfig = Field(default=RegionGrowingConfig(), description="Grown pseudo-labels.")
    fine_tuning: FineTuningConfig = Field(default=FineTuningConfig(), description="Training on one case.")
    replay: ReplayConfig = Field(default=ReplayConfig(), description="Training on earlier cases.")
    validation: ValidationConfig = Field(default=ValidationConfig(), description="Checks on shared updates.")
    dice_estimate: DiceEstimateConfig = Field(default=DiceEstimateConfig(), description="The reported Dice estimate.")
    disabled_components: tuple[AblationComponent, ...] = Field(
        default=(), alias="without", description="Comma-separated components to turn off, for an ablation."
    )

    @field_validator("disabled_components", mode="before")
    @classmethod
    def _split_names(cls, names: object) -> object:
        return names.split(",") if isinstance(names, str) else names

    def is_enabled(self, component: AblationComponent) -> bool:
        """Return whether `component` is in use."""
        return component not in self.disabled_components
